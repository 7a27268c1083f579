"""Latency measurement, through `gpiqa bench`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.sources import Selection, load_items
from gpiqa_ort.evaluation import latency
from gpiqa_ort.evaluation.bench_file import BenchPlan
from gpiqa_ort.model.directory import open_graph
from tests.support.environment import run_gpiqa


def test_bench_measures_every_setting_and_stores_raw_samples(llama, tmp_path):
    bench_path = tmp_path / "bench.json"
    arguments = ["--threads", "1,2", "--prompt-lengths", "4,200", "--new-tokens", 3]
    arguments += ["--repeats", 4, "--limit", 2, "--out", bench_path]
    output = run_gpiqa("bench", llama, *arguments).stdout
    bench = json.loads(bench_path.read_bytes())
    settings = [(row["threads"], row["prompt_tokens"]) for row in bench["measurements"]]
    assert settings == [(1, 4), (1, 200), (2, 4), (2, 200)]
    for measurement in bench["measurements"]:
        first_token_ms, next_token_ms = measurement["first_token_ms"], measurement["next_token_ms"]
        assert (len(first_token_ms["samples"]), len(next_token_ms["samples"])) == (4, 12)
        assert [next_token_ms[name] for name in ("p50", "p90", "p99")] == pytest.approx(
            np.percentile(next_token_ms["samples"], [50, 90, 99])
        )
        assert measurement["decode_tokens_per_second"] == pytest.approx(1000 / next_token_ms["p50"])
        # The peak is that of the measuring subprocess, which does not import torch.
        assert 10**7 < measurement["peak_memory_bytes"] < 3 * 10**8
    token_counts = {row["language"]: row["tokens_per_item"] for row in bench["languages"]}
    assert len(token_counts) == 14 and token_counts["hin_deva"] > token_counts["eng_latn"]
    assert "prefill tok/s" in output and "hin_deva" in output
    report = gpiqa_ort.write_report(bench_path, tmp_path / "page.html")
    assert report["summary"]["title"] == "Latency"
    with pytest.raises(GpiqaError, match="don't fit the model's context"):
        gpiqa_ort.bench(llama, prompt_lengths=[500])


STEADY, NOISY, NOISIER = [10, 10, 11], [10, 20, 30], [10, 20, 90]


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [([STEADY], STEADY), ([NOISY, STEADY], STEADY), ([NOISY, NOISIER], NOISY)],
)
def test_noisy_measurement_is_repeated_once(monkeypatch, attempts, expected):
    warmup_ms = 1000
    latencies_ms = iter([warmup_ms, *(sample for samples in attempts for sample in samples)])
    decoder = SimpleNamespace(
        thread_count=1,
        load_seconds=0,
        cpu_node_fraction=1,
        vocabulary_size=8,
        time_generation=lambda prompt, token_count: [next(latencies_ms)] * token_count,
    )
    monkeypatch.setattr(latency, "_TimedDecoder", lambda *arguments: decoder)
    measurement = latency.measure_latency(None, None, 4, BenchPlan(1, 3, 1))
    assert measurement.first_token_ms.samples == expected
    assert measurement.is_noisy == (expected is NOISY)
    assert list(latencies_ms) == []


@pytest.mark.parametrize("warms_each_shape", [True, False])
def test_first_pass_at_each_length_is_untimed_on_a_device(llama, monkeypatch, warms_each_shape):
    lengths = []

    def time_generation(prompt, token_count):
        lengths.append(len(prompt))
        return [45 if lengths.count(len(prompt)) == 1 else 5]

    decoder = SimpleNamespace(
        thread_count=1,
        warning=None,
        warms_each_shape=warms_each_shape,
        time_generation=time_generation,
    )
    monkeypatch.setattr(latency, "_TimedDecoder", lambda *arguments: decoder)
    items = load_items("sample", Selection(limit=2)).items
    results, _ = latency.measure_language_latencies(
        open_graph(llama / "model.onnx"), None, items, BenchPlan(1, 1, 1)
    )
    samples = {sample for result in results for sample in result.item_ms.samples}
    assert samples == ({5} if warms_each_shape else {5, 45})
