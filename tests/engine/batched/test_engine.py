"""The batched engine on the CPU provider, against transformers and the other engines."""

import dataclasses
import itertools
import shutil

import numpy as np
import onnxruntime
import pytest
from scipy import stats

from gpiqa_ort import GpiqaError
from gpiqa_ort.engine.batched.engine import BatchedEngine
from gpiqa_ort.engine.batched.kv_cache import allocate_zeros
from gpiqa_ort.engine.batched.limits import DEVICE_LIMITS, BatchLimits
from gpiqa_ort.engine.interface import (
    GenerationRequest,
    InsufficientMemoryError,
    Prompt,
    Request,
    SamplingParams,
    Throughput,
)
from gpiqa_ort.model.directory import open_graph
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import ORT_VERSION, is_allocation_failure
from tests.engine.helpers import (
    compute_reference_logprobs,
    generate_completions,
    make_random_groups,
    make_random_prompts,
    open_engine,
    score_groups,
)
from tests.support import graphs, oracle
from tests.support.check_provider import generate_replies
from tests.support.environment import make_item
from tests.support.model_factory import VOCABULARY

SMALL_LIMITS = BatchLimits(64, 1 << 20, 16, 3)  # chunks long sequences, and refills slots
ARCHITECTURES = ["llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt2", "neox", "ragged"]
GENAI_ARCHITECTURES = ["llama", "qwen3", "gemma2", "gemma3", "phi3-unwindowed"]
MATRIX = [
    *((name, "get_export", mode) for name in ARCHITECTURES for mode in ("fused", "decomposed")),
    *((name, "get_optimum_export", "fused") for name in ARCHITECTURES),
    *((name, "get_genai_export", "fused") for name in GENAI_ARCHITECTURES),
    ("llama", "get_genai_export", "decomposed"),
]


def open_batched_engine(model_directory, limits=None):
    engine = open_engine(model_directory, engine="batched", threads=1)
    assert engine.name == "batched"
    engine.sizer.limits = limits or engine.sizer.limits
    return engine


def make_unequal_prompts(prompt_count):
    return [
        dataclasses.replace(prompt, max_new_tokens=3 + 5 * index % 9)
        for index, prompt in enumerate(make_random_prompts(prompt_count, 0))
    ]


@pytest.mark.parametrize(
    ("name", "factory_method", "attention_mode"), MATRIX, indirect=["attention_mode"]
)
def test_scores_match_transformers_and_resumed_replies_match_plain_engine(
    model_factory, name, factory_method, attention_mode
):
    if "gemma" in name and "genai" in factory_method and ORT_VERSION < (1, 32):
        pytest.skip("the builder emits operators that this ONNX Runtime version cannot load")
    model = getattr(model_factory, factory_method)(name)
    engine, groups = open_batched_engine(model), make_random_groups(3)
    # The fused kernel rejects the head size of "ragged" and the rotary size of "neox".
    assert engine.model.layout.is_decomposed == (
        attention_mode == "decomposed" or name in {"ragged", "neox"}
    )
    checkpoint = model_factory.get_checkpoint(name)
    expected = [compute_reference_logprobs(checkpoint, group) for group in groups]
    oracle.assert_same_scores(score_groups(engine, groups), expected)
    engine.sizer.limits = SMALL_LIMITS
    oracle.assert_same_scores(score_groups(engine, groups), expected)

    prompts, greedy = make_unequal_prompts(7), SamplingParams()
    plain_engine = open_engine(model, engine="plain", threads=1)
    assert generate_replies(engine, prompts, greedy, interrupted_step=6) == generate_replies(
        plain_engine, prompts, greedy
    )


@pytest.mark.parametrize(
    ("precision", "options", "tolerance"),
    [("fp16", {}, 0.05), ("int4", {}, 0.1), ("int4", {"activations": "fp16"}, 0.05)],
)
def test_reduced_precision_matches_plain_engine(
    model_factory, attention_mode, precision, options, tolerance
):
    model, groups = model_factory.get_export("llama", precision, **options), make_random_groups(6)
    expected = score_groups(open_engine(model, engine="plain", threads=1), groups)
    actual = score_groups(open_batched_engine(model), groups)
    assert np.abs(np.subtract(actual, expected)).mean() < tolerance


def test_sequences_fill_the_context(model_factory, attention_mode):
    """The bucket of 100 tokens is 128, which exceeds this model's rotary table."""
    model = model_factory.get_export("llama", max_position_embeddings=100)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=101, dtype=np.int32)
    groups, prompts = [[Request(tokens, 1)]], [Prompt(tokens[:97], 3, (0,))]
    plain_engine = open_engine(model, engine="plain", threads=1)
    for limits in (None, SMALL_LIMITS):
        engine = open_batched_engine(model, limits)
        oracle.assert_same_scores(score_groups(engine, groups), score_groups(plain_engine, groups))
        assert generate_replies(engine, prompts, SamplingParams()) == generate_replies(
            plain_engine, prompts, SamplingParams()
        )


@pytest.mark.parametrize("sampling", [SamplingParams(0.8, 0.95), SamplingParams(1.5, 0.6, 12)])
def test_sampler_matches_packed_engine(llama, sampling):
    engine, packed_engine = open_batched_engine(llama), open_engine(llama, threads=1)
    assert packed_engine.name == "packed"
    prompts = make_unequal_prompts(20)
    assert generate_replies(engine, prompts, sampling, 5) == generate_replies(
        packed_engine, prompts, sampling
    )

    # With different seeds, the two samples must come from one distribution.
    counts = []
    for seed, sampler in enumerate((engine, packed_engine)):
        prompts = [Prompt(np.int32([5, 6, 7]), 1, (seed, index)) for index in range(2000)]
        token_ids = np.ravel(generate_replies(sampler, prompts, sampling))
        counts.append(np.bincount(token_ids, minlength=VOCABULARY))
    is_frequent = np.sum(counts, axis=0) >= 10
    assert stats.chi2_contingency(np.array(counts)[:, is_frequent]).pvalue > 0.01


class SessionRecorder:
    """Records the input shapes of each session call, and the bytes that are read on the host."""

    def __init__(self, monkeypatch):
        self.shapes, self.read_bytes, self._inputs = set(), 0, {}
        binding_class, to_numpy = onnxruntime.IOBinding, onnxruntime.OrtValue.numpy
        bind_array, bind_pointer = binding_class.bind_cpu_input, binding_class.bind_input
        run = onnxruntime.InferenceSession.run_with_iobinding

        def record_array(binding, name, array):
            self._inputs[name] = array.shape
            bind_array(binding, name, array)

        def record_pointer(binding, name, *arguments):
            self._inputs[name] = tuple(arguments[3])
            bind_pointer(binding, name, *arguments)

        def record_run(session, binding, options=None):
            if "input_ids" in self._inputs:
                self.shapes.add(frozenset(self._inputs.items()))
            self._inputs = {}
            run(session, binding, options)

        def record_read(value):
            self.read_bytes += value.tensor_size_in_bytes()
            return to_numpy(value)

        monkeypatch.setattr(binding_class, "bind_cpu_input", record_array)
        monkeypatch.setattr(binding_class, "bind_input", record_pointer)
        monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", record_run)
        monkeypatch.setattr(onnxruntime.OrtValue, "numpy", record_read)


def test_500_items_use_few_shapes_and_read_back_no_logits(llama, monkeypatch):
    engine = open_batched_engine(llama, dataclasses.replace(DEVICE_LIMITS, max_cells=8192))
    groups, recorder = make_random_groups(500), SessionRecorder(monkeypatch)
    list(engine.score(groups, with_distributions=True))
    requests = [request for group in groups for request in group]
    assert len({len(request.tokens) for request in requests}) > 70
    assert len(recorder.shapes) <= 12
    # A fold has 1,024 bytes; the logits of a token would have 2,560.
    scored_count = sum(len(request.tokens) - request.start for request in requests)
    assert 512 * scored_count < recorder.read_bytes < 1100 * scored_count


@pytest.mark.parametrize("sampling", [SamplingParams(), SamplingParams(0.8, 0.95)])
def test_500_replies_use_few_shapes_and_read_back_only_tokens(llama, monkeypatch, sampling):
    engine = open_batched_engine(llama, dataclasses.replace(DEVICE_LIMITS, max_cells=8192))
    recorder, throughput = SessionRecorder(monkeypatch), Throughput()
    step_bytes = []
    for _ in engine.generate(GenerationRequest(make_random_prompts(500, 6), sampling), throughput):
        step_bytes.append(recorder.read_bytes)
        recorder.read_bytes = 0
    assert throughput.decode_tokens == 500 * 5 and len(step_bytes) == 6
    assert len(recorder.shapes) <= 8
    # Each row returns its token, and two floats that reveal NaN. Buckets add up to an eighth.
    assert all(500 * 16 <= count <= 500 * 18 for count in step_bytes)


def fail_above(monkeypatch, max_token_count, passing_call_count=0):
    """Make a call of the body fail like CUDA's arena if it has more than `max_token_count`."""
    bind_array = onnxruntime.IOBinding.bind_cpu_input
    run, call_indices = onnxruntime.InferenceSession.run_with_iobinding, itertools.count()

    def record_size(binding, name, array):
        bind_array(binding, name, array)
        if name == "token_indices" and next(call_indices) >= passing_call_count:
            binding.is_too_large = array.size > max_token_count

    def run_or_fail(session, binding, options=None):
        if getattr(binding, "is_too_large", False):
            raise RuntimeError("Failed to allocate memory for requested buffer of size 1073741824")
        run(session, binding, options)

    monkeypatch.setattr(onnxruntime.IOBinding, "bind_cpu_input", record_size)
    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", run_or_fail)


def test_allocation_failure_shrinks_scoring_batches(llama, monkeypatch):
    engine, groups = open_batched_engine(llama), make_random_groups(20)
    expected = score_groups(engine, groups)
    fail_above(monkeypatch, 40, passing_call_count=1)
    oracle.assert_same_scores(score_groups(engine, groups), expected)
    assert engine.sizer.limits.max_cells == 32
    fail_above(monkeypatch, 0)
    with pytest.raises(GpiqaError, match="ran out of memory with a batch of one token"):
        score_groups(engine, groups)


def test_allocation_failure_shrinks_the_cache_and_loses_no_token(llama, monkeypatch):
    engine = open_batched_engine(llama, BatchLimits(1024, 1 << 21, 128, 16))
    prompts, sampling, throughput = make_unequal_prompts(30), SamplingParams(0.8), Throughput()
    expected = generate_completions(engine, prompts, sampling)
    fail_above(monkeypatch, 200, passing_call_count=4)
    assert generate_completions(engine, prompts, sampling, throughput) == expected
    assert throughput.evictions and engine.sizer.limits.max_cells < 1024


def test_allocation_failure_of_onnx_runtime_is_recognized():
    """The message is ONNX Runtime's own: no host can allocate this buffer."""
    _, buffers = allocate_zeros(Provider(), "float16", 5, 2)
    assert [buffer.numpy().tolist() for buffer in buffers] == [[0] * 5] * 2
    assert buffers[0].data_ptr() != buffers[1].data_ptr()
    for size, expected in ((2**58, True), (-1, False)):
        with pytest.raises(GpiqaError) as raised:
            allocate_zeros(Provider(), "float32", size, 1)
        assert is_allocation_failure(raised.value) == expected


def test_slot_count_follows_the_memory_budget(llama):
    loaded = open_batched_engine(llama)
    prompts = [Prompt(np.int32([5, 6]), 500, (index,)) for index in range(40)]
    request, slot_bytes = GenerationRequest(prompts, SamplingParams()), 512 * 512

    def count_slots(budget_bytes):
        engine = BatchedEngine(loaded.model, loaded._reducer, DEVICE_LIMITS, budget_bytes)
        stream = engine.generate(request)
        next(iter(stream))
        return len(stream.get_partial_outputs())

    assert count_slots(1 << 30) == 40
    assert 5 <= count_slots(8 * slot_bytes) <= 7
    with pytest.raises(InsufficientMemoryError):
        count_slots(slot_bytes)


@pytest.mark.parametrize("options", [{}, {"format": "prompted", "max_new_tokens": 3}])
def test_nan_does_not_spread_to_other_items(
    model_factory, tmp_path, evaluate_model, attention_mode, options
):
    directory = shutil.copytree(model_factory.get_export("qwen2"), tmp_path / "model")
    [[token_id]] = open_graph(directory / "model.onnx").load_tokenizer().encode(["~"])
    graphs.set_nan_embedding(directory, token_id)
    items = [make_item("fine", "a", "b"), make_item("not~fine", "a", "b"), make_item("c", "a", "b")]
    with pytest.raises(GpiqaError, match=r"item 1 .*not~fine.* NaN"):
        evaluate_model(directory, items, engine="batched", **options)
