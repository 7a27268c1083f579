"""The KL estimate and the top-1 agreement from sketches, compared with exact values."""

import base64
import json
import struct

import msgspec
import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.benchmark.sources import Selection, load_items
from gpiqa_ort.common.serialization import decode_json, encode_json_line
from gpiqa_ort.engine.interface import Distributions, Request
from gpiqa_ort.evaluation.completion import encode_items
from gpiqa_ort.evaluation.records import Record, create_record
from gpiqa_ort.evaluation.run_reader import read_run
from gpiqa_ort.evaluation.sketches import (
    TEXT_SEGMENT_COUNT,
    SketchInput,
    compare_sketches,
    encode_sketches,
)
from gpiqa_ort.model.directory import open_graph
from tests.support.ops import compute_log_softmax
from tests.support.sketches import compute_exact_kl, compute_reference_logits, create_sketch_fields

ITEM = Item("source", "eng_latn", 0, "id", "prompt", ("a", "b"), 0, "custom")
ITEM_COUNT, TOKEN_COUNT, VOCABULARY_SIZE = 30, 12, 1000


def create_records(logits, segment_count=1, token_seed=0):
    """`logits` is [items, tokens, vocabulary]. Both choices have the same tokens and logits."""
    rng, records = np.random.default_rng(token_seed), []
    for rows in logits:
        requests = [Request(rng.integers(VOCABULARY_SIZE, size=5 + len(rows), dtype=np.int32), 5)]
        fields = create_sketch_fields(2 * requests, np.tile(rows, (2, 1)), segment_count)
        scores = {"logprobs": (-1.0, -1.0), "scored_tokens": (len(rows),) * 2}
        records.append(create_record(ITEM, 0, **scores, **fields))
    return records


def draw_logits(rng, scale=2.0, shape=(ITEM_COUNT, TOKEN_COUNT, VOCABULARY_SIZE)):
    return scale * rng.standard_normal(shape)


def compute_mean_kl(divergences):
    return divergences.kl_sums.sum() / divergences.token_counts.sum()


def assert_estimates_kl(baseline, candidate, tolerance=0.1, **options):
    divergences = compare_sketches(*(create_records(x, **options) for x in (baseline, candidate)))
    expected = compute_exact_kl(baseline, candidate).mean()
    assert compute_mean_kl(divergences) == pytest.approx(expected, rel=tolerance)
    return divergences


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.sampled_from([0.5, 2, 3]), st.sampled_from([0.005, 0.1, 0.5, 1]))
def test_estimate_matches_exact_kl_and_top_tokens(seed, logit_scale, noise_scale):
    rng = np.random.default_rng(seed)
    baseline = draw_logits(rng, logit_scale)
    candidate = baseline + draw_logits(rng, noise_scale)
    divergences = assert_estimates_kl(baseline, candidate)
    expected_counts = 2 * (baseline.argmax(-1) == candidate.argmax(-1)).sum(-1)
    false_match_counts = divergences.top1_match_counts - expected_counts
    assert false_match_counts.min() == 0 and false_match_counts.sum() <= 8
    assert (divergences.token_counts == 2 * TOKEN_COUNT).all()


@pytest.mark.parametrize("other_token_id", [4, 3 + 256, 3 + 512])
def test_error_that_is_equal_at_every_position_is_unbiased(other_token_id):
    """Probability moves between two tokens, which may share a bucket."""
    baseline = np.full((100, TOKEN_COUNT, VOCABULARY_SIZE), -20.0)
    baseline[..., [3, other_token_id]] = 0
    candidate = baseline.copy()
    candidate[..., 3] += 0.3
    assert_estimates_kl(baseline, candidate)


def test_one_text_is_estimated_within_ten_percent_almost_always():
    rng = np.random.default_rng(0)
    baseline = draw_logits(rng, shape=(40, 60, VOCABULARY_SIZE))
    candidate = baseline + draw_logits(rng, 0.2, baseline.shape)
    divergences = assert_estimates_kl(baseline, candidate, segment_count=TEXT_SEGMENT_COUNT)
    ratios = divergences.kl_sums / (2 * compute_exact_kl(baseline, candidate).sum(-1))
    assert np.mean(abs(ratios - 1) < 0.1) >= 0.9


def test_padded_vocabulary_and_rounding_add_no_divergence():
    rng = np.random.default_rng(0)
    logits = draw_logits(rng)
    padded = np.pad(
        logits + draw_logits(rng, 1e-4), [(0, 0), (0, 0), (0, 600)], constant_values=-60
    )
    assert compute_mean_kl(compare_sketches(create_records(logits), create_records(padded))) < 2e-7
    assert not compare_sketches(create_records(logits), create_records(logits)).kl_sums.any()


def test_unrelated_distributions_give_a_large_finite_estimate():
    rng = np.random.default_rng(0)
    divergences = compare_sketches(*(create_records(draw_logits(rng, 20)) for _ in range(2)))
    assert 8 < compute_mean_kl(divergences) < 12


def test_records_without_sketches_or_with_other_tokens_are_not_compared():
    logits = draw_logits(np.random.default_rng(0))
    records = create_records(logits)
    version_1 = [create_record(ITEM, 0, logprobs=(-1.0, -1.0))] * ITEM_COUNT
    for other in (version_1, create_records(logits, token_seed=1)):
        assert compare_sketches(records, other) is compare_sketches(other, records) is None


def test_damaged_sketch_raises():
    [record] = create_records(draw_logits(np.random.default_rng(0))[:1])
    for name in ("sketch", "top_tokens"):
        line = json.dumps(json.loads(encode_json_line(record)) | {name: "AAAA"})
        with pytest.raises(GpiqaError, match="wrong length"):
            decode_json(Record, line.encode(), "items.jsonl")
    infinite = msgspec.structs.replace(record, sketch=b"\x00\x7c" * 256)
    with pytest.raises(GpiqaError, match="not finite"):
        compare_sketches([infinite], [infinite])


def hash_as_documented(value):
    value %= 2**32
    value = (value ^ value >> 16) * 0x85EBCA6B % 2**32
    value = (value ^ value >> 13) * 0xC2B2AE35 % 2**32
    return value ^ value >> 16


@pytest.mark.parametrize("segment_count", [1, 4])
def test_stored_fields_follow_the_documented_format(segment_count):
    """This transcribes docs/formats.md. A difference makes stored runs incomparable."""

    def get_sign(seed, index):
        return 1 if hash_as_documented(seed % 65536 + index) < 2**31 else -1

    sequences = [([7, 599, 0, 300, 12], 2), ([7, 599, 41, 256], 2)]
    contexts = [ids[:end] for ids, start in sequences for end in range(start, len(ids))]
    logits = draw_logits(np.random.default_rng(0), shape=(len(contexts), 600))
    integers = [value for ids, start in sequences for value in (start, len(ids), *ids)]
    digest = xxhash.xxh32_intdigest(struct.pack(f"<{len(integers)}i", *integers))
    expected, fingerprints = np.zeros((segment_count, 256)), []
    for index, (context, logprobs) in enumerate(
        zip(contexts, compute_log_softmax(logits), strict=True)
    ):
        context_seed = hash_as_documented(sum(context) + len(context))
        seed = hash_as_documented(digest + index)
        for token_id, logprob in enumerate(logprobs):
            bucket = (token_id - (seed >> 24)) % 256
            sign = get_sign(context_seed, token_id // 256) * get_sign(seed, bucket)
            expected[index % segment_count, bucket] += sign * np.exp(logprob / 2)
        top_id = int(logprobs.argmax())
        fingerprints.append((top_id + hash_as_documented(seed + top_id // 256)) % 256)

    requests = [Request(np.int32(ids), start) for ids, start in sequences]
    stored = json.loads(encode_json_line(create_sketch_fields(requests, logits, segment_count)))
    assert stored["tokens_digest"] == digest
    assert list(base64.b64decode(stored["top_tokens"])) == fingerprints
    actual = np.frombuffer(base64.b64decode(stored["sketch"]), "<f2")
    np.testing.assert_allclose(actual, expected.ravel(), rtol=2**-11, atol=1e-7)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_runs_estimate_the_exact_kl_of_a_quantized_model(model_factory, evaluate_model, precision):
    directories = [model_factory.get_export("llama", name) for name in ("fp32", precision)]
    model, items = (
        open_graph(directories[0] / "model.onnx"),
        load_items("sample", Selection()).items,
    )
    groups = [
        encoded.requests for encoded in encode_items(items, model.load_tokenizer(), model.config)
    ]
    baseline, candidate = (compute_reference_logits(path, groups) for path in directories)
    divergences = compare_sketches(
        *(read_run(evaluate_model(path, "sample")["folder"]).records for path in directories)
    )
    expected_kl = compute_exact_kl(baseline, candidate).mean()
    assert compute_mean_kl(divergences) == pytest.approx(expected_kl, rel=0.1)
    assert divergences.token_counts.sum() == len(baseline)
    assert divergences.top1_match_counts.sum() / len(baseline) == pytest.approx(
        np.mean(baseline.argmax(1) == candidate.argmax(1)), abs=0.01
    )


def test_engines_and_instruction_sets_agree_at_fp32(llama, evaluate_model):
    baseline = read_run(evaluate_model(llama)["folder"]).records
    for options in ({"engine": "plain"}, {"kernels": "portable"}):
        candidate = read_run(evaluate_model(llama, **options)["folder"]).records
        divergences = compare_sketches(baseline, candidate)
        assert compute_mean_kl(divergences) < 1e-7
        assert (divergences.top1_match_counts == divergences.token_counts).all()


def test_sketch_is_independent_of_the_items_encoded_with_it():
    rng, items = np.random.default_rng(0), []
    for index in range(40):
        tokens = rng.integers(1000, size=rng.integers(2, 30), dtype=np.int32)
        folds = rng.normal(size=(len(tokens) - 1, 256)).astype(np.float32)
        distributions = [Distributions(folds, tokens[1:])]
        items.append(SketchInput([Request(tokens, 1)], distributions, 1 + index % 4))
    assert list(encode_sketches(items)) == [next(encode_sketches([item])) for item in items]
