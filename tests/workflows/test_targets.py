"""`export` and `sweep` with target sizes, a target KL and calibration text."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.cli import commands
from gpiqa_ort.inputs.export_settings import parse_target_sizes
from gpiqa_ort.model.directory import CALIBRATION_HASHES, EXPORT_RECORD, open_graph
from tests.support.directories import list_names
from tests.support.environment import make_item, read_records
from tests.support.fast_exports import speed_up_exports
from tests.support.subprocesses import run_in_process

PROMPT = "To stop a wooden drawer from sticking, rub its runners with"
ITEMS = [make_item("To cool tea, add", "ice", "fire"), make_item(PROMPT, "wax", "glue")]


class MockExporter:
    """Copies a quick export for each job, and raises `error` before the job `error_index`."""

    def __init__(self, model_factory):
        self.model_factory, self.calls = model_factory, []
        self.error = self.error_index = None

    def export_variants(self, source, jobs, texts, show_progress):
        self.calls.append(([directory.name for directory, _ in jobs], texts))
        for index, (directory, record) in enumerate(jobs):
            export = self.model_factory.get_export("llama", record["precision"])
            ignore_record = shutil.ignore_patterns(EXPORT_RECORD)
            shutil.copytree(export, directory, ignore=ignore_record, dirs_exist_ok=True)
            if index == self.error_index:
                self.error_index = None
                (jobs[0][0] / "temporary").mkdir()
                raise self.error
            (directory / EXPORT_RECORD).write_text(json.dumps(record), "utf-8")


@pytest.fixture(autouse=True)
def _run_children_in_process(model_factory, monkeypatch, tmp_path):
    for module in ("workflows.sweep", "inputs.exports"):
        monkeypatch.setattr(f"gpiqa_ort.{module}.run_in_subprocess", run_in_process)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with speed_up_exports(model_factory.root):
        yield


@pytest.fixture
def exporter(model_factory, llama, monkeypatch):
    model_factory.get_export("llama", "int4")  # before the real exporter is replaced
    mock = MockExporter(model_factory)
    monkeypatch.setattr("gpiqa_export.pipeline.export_variants", mock.export_variants)
    return mock


@pytest.fixture
def checkpoint(model_factory):
    return model_factory.get_checkpoint("llama")


@pytest.fixture
def run_sweep(checkpoint, tmp_path, monkeypatch):
    """A sweep that stops after its exports. It returns the names of its models."""

    def stop_sweep(_, names):
        raise StopIteration(names)

    def run(models=checkpoint, **options):
        with pytest.raises(StopIteration) as caught:
            gpiqa_ort.sweep(models, ITEMS, tmp_path / "out", bench=False, **options)
        return caught.value.value

    monkeypatch.setattr("gpiqa_ort.report.sweep_directory.SweepDirectory.start_sweep", stop_sweep)
    return run


@pytest.fixture
def text_path(tmp_path):
    (path := tmp_path / "notes.txt").write_text(f"Tip 7: {PROMPT.lower()} a candle.", "utf-8")
    return path


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ("92MB, 112 MB,92mb", ["112MB", "92MB"]),
        (["1.5GB", 250_000], ["1500MB", "0.25MB"]),
        ("90MB-150MB", ["150MB", "132MB", "116MB", "102MB", "90MB"]),
        (["90-150MB", "1GB"], ["1000MB", "150MB", "132MB", "116MB", "102MB", "90MB"]),
    ],
)
def test_sizes_are_parsed(sizes, expected):
    assert list(map(str, parse_target_sizes(sizes))) == expected


@given(st.integers(1, 10**10), st.integers(0, 10**10))
def test_range_has_its_bounds_and_distinct_names(lower, width):
    variants = parse_target_sizes(f"{lower}-{lower + width}")
    sizes = [variant.target_size_bytes for variant in variants]
    assert (sizes[0], sizes[-1]) == (max(sizes), min(sizes)) == (lower + width, lower)
    assert len(set(map(str, variants))) == len(variants) <= 5


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("export", {"target_size": "1MB", "target_kl": 0.1}, "conflict; give only one"),
        ("export", {"target_size": "1MB", "precision": "int8"}, "omit --precision int8"),
        ("export", {"target_kl": 0.1, "quick": True}, "--target-kl needs calibration"),
        ("export", {"target_size": "big"}, "target-size must be a size such as 110MB"),
        ("export", {"target_size": 0}, "target-size must be a size"),
        ("export", {"target_kl": 0}, "target-kl must be above 0"),
        ("export", {"target_kl": float("nan")}, "target-kl must be above 0"),
        ("export", {"precision": "int4", "effort": "most"}, "effort must be one of"),
        ("export", {"calibration": "a.txt"}, "--calibration applies to int4, not to fp32"),
        ("export", {"precision": "int4", "calibration": "a.txt"}, "is not a file"),
        ("export", {"precision": "int4", "calibration": [{"text": "a"}]}, "takes file paths"),
        ("export", {"activations": "fp16"}, "applies to int8 and int4, not to fp32"),
        ("export", {"precision": "fp16", "activations": "fp32"}, "not to fp16"),
        ("export", {"precision": "int8", "activations": "bf16"}, "activations must be one of"),
        ("sweep", {"precisions": ["fp32"], "activations": "fp16"}, "applies to int8 and int4"),
        ("sweep", {"sizes": "2MB-1MB"}, "a rising range"),
        ("sweep", {"sizes": "1MB,"}, "sizes must be a list"),
        ("sweep", {"sizes": "1MB", "quick": True}, "--sizes needs calibration"),
        ("sweep", {"precisions": ["fp32", "int8"], "effort": "high"}, "not to fp32 or int8"),
    ],
)
def test_invalid_options_raise_before_any_export(
    checkpoint, exporter, tmp_path, command, options, message
):
    arguments = [checkpoint, *[ITEMS] * (command == "sweep"), tmp_path / "out"]
    with pytest.raises(GpiqaError, match=message):
        getattr(gpiqa_ort, command)(*arguments, **options)
    assert (exporter.calls, list_names(tmp_path)) == ([], [])


def test_sweep_exports_what_is_missing_or_outdated_in_one_call(run_sweep, exporter, tmp_path):
    (notes := tmp_path / "notes.md").write_text("Some other text.", "utf-8")
    names = ["llama-0-fp32", "llama-0-2MB", "llama-0-1MB", "llama-0-kl0.05"]
    assert run_sweep(sizes="1MB,2MB", target_kl=0.05) == names
    run_sweep(sizes="1MB,3MB")
    for options in ({"calibration": notes}, {"calibration": [notes]}, {}, {"effort": "high"}):
        run_sweep(sizes="1MB", **options)
    assert exporter.calls == [
        (names, []),
        (["llama-0-3MB"], []),
        (["llama-0-1MB"], ["Some other text."]),
        (["llama-0-1MB"], []),
        (["llama-0-1MB"], []),
    ]
    assert not (tmp_path / "out/previous").exists()


def test_sweep_gives_fp16_activations_only_to_quantized_models(
    model_factory, llama, run_sweep, tmp_path, request
):
    int8, int8_fp16 = (
        model_factory.get_export("llama", "int8", activations=name) for name in ("fp32", "fp16")
    )
    request.getfixturevalue("exporter")
    options = {"precisions": ["fp32", "int4"], "sizes": "1MB"}
    names = ["llama-0-fp32", "llama-0-int4-fp16", "llama-0-1MB-fp16"]
    assert run_sweep(**options, activations="fp16") == names
    records = [
        json.loads((tmp_path / "out/models" / name / EXPORT_RECORD).read_bytes()) for name in names
    ]
    assert [record.get("activations") for record in records] == [None, "fp16", "fp16"]
    assert run_sweep([llama, int8_fp16], activations="fp16") == [llama.name, int8_fp16.name]
    with pytest.raises(GpiqaError, match="no model fits the options"):
        run_sweep([llama, int8], activations="fp16")


@pytest.mark.parametrize("is_killed", [False, True])
def test_interrupted_sweep_keeps_its_finished_exports(
    run_sweep, exporter, tmp_path, monkeypatch, is_killed
):
    exporter.error, exporter.error_index = KeyboardInterrupt, 2
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for name in ("remove_path", "_install_finished_exports") if is_killed else ():
            patch.setattr(f"gpiqa_ort.workflows.sweep_exports.{name}", lambda *_: None)
        run_sweep(sizes="1MB,2MB")
    names = run_sweep(sizes="1MB,2MB")
    assert exporter.calls[1:] == [(["llama-0-1MB"], [])]
    assert list_names(tmp_path / "out/models") == sorted(names)
    assert not list(tmp_path.glob("out/models/*/temporary"))


def test_only_fp32_onnx_models_are_exported_at_each_size(model_factory, llama, run_sweep, exporter):
    int4 = model_factory.get_export("llama", "int4")
    assert run_sweep([int4, llama], sizes="1MB") == [llama.name, int4.name, f"{llama.name}-1MB"]
    with pytest.raises(GpiqaError, match="--sizes has nothing to export"):
        run_sweep(int4, sizes="1MB")


def test_sweep_rejects_calibration_text_with_an_item_beyond_its_limit(
    run_sweep, exporter, text_path
):
    with pytest.raises(GpiqaError, match=r"notes\.txt contains .*item 1"):
        run_sweep(calibration=text_path, limit=1)
    assert exporter.calls == []


def test_unreachable_size_of_any_checkpoint_raises_before_tracing(
    model_factory, checkpoint, run_sweep, monkeypatch
):
    larger = model_factory.get_checkpoint("llama", vocab_size=20_000)
    monkeypatch.setattr("gpiqa_export.pipeline.trace_model", lambda *_: pytest.fail("it traced"))
    with pytest.raises(GpiqaError, match="smallest"):
        run_sweep([checkpoint, larger], sizes="0.5MB")


def test_export_shows_its_allocation_and_runs_count_the_calibrated_items(
    llama, text_path, tmp_path, evaluate_model, capsys
):
    out = tmp_path / "small"
    arguments = ["export", llama, "--out", out, "--target-size=1MB", "--calibration", text_path]
    commands.app(list(map(str, arguments)), standalone_mode=False)
    record, output = json.loads((out / EXPORT_RECORD).read_bytes()), capsys.readouterr().out
    assert "limit 1 MB" in output and f"held-out text: {record['held_out_kl']:.3g}" in output
    assert all(name in output for name in record["allocation"])
    assert not any(b"wooden" in path.read_bytes() for path in out.glob("gpiqa*"))
    assert open_graph(out / "model.onnx").size_bytes <= 10**6

    gpiqa_ort.bundle(out, ITEMS, tmp_path / "bundle.zip")
    results = evaluate_model(tmp_path / "bundle.zip", None)
    assert (results["engine"], results["model"]["modified_since_export"]) == ("packed", False)
    assert results["calibrated_items"] == results["counts"]["calibrated"] == 1
    assert [record.get("calibrated") for record in read_records(results)] == [None, True]
    (out / CALIBRATION_HASHES).unlink()
    assert open_graph(out / "model.onnx").build_summary().modified_since_export
