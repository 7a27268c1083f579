"""LFM2 and Qwen3.5 on the packed engine, against stock ONNX Runtime and transformers."""

import functools
import shutil

import numpy as np
import pytest

from bench.drivers.community_layout import write_layout
from gpiqa_ort.engine.block_manager import BLOCK_SIZE
from gpiqa_ort.engine.interface import Prompt, Request, SamplingParams, Throughput
from gpiqa_ort.engine.packed import engine as packed_engine
from gpiqa_ort.engine.packed.engine import PackedEngine
from gpiqa_ort.engine.packed.model import PackedModel
from gpiqa_ort.engine.packed.runner import ResourceLimits
from gpiqa_ort.engine.plain import PlainEngine
from gpiqa_ort.graph.pipeline import write_packed_graphs
from gpiqa_ort.kernels import choose_instruction_set, get_instruction_sets
from gpiqa_ort.model.decoder import Decoder
from gpiqa_ort.model.directory import open_graph
from gpiqa_ort.model.graph_info import INT8_ACTIVATION_ATTRIBUTES, disable_attributes, read_proto
from gpiqa_ort.model.provider import Provider
from gpiqa_ort.model.session import ORT_VERSION, create_session_options, open_model_session
from tests.engine.helpers import (
    generate_completions,
    make_random_groups,
    make_random_prompts,
    score_groups,
)
from tests.support import graphs
from tests.support.model_factory import VOCABULARY, call_genai_worker
from tests.support.oracle import assert_same_scores
from tests.support.rewriting import validate_rewrite
from tests.support.unfused_convolutions import unfuse_convolutions

pytestmark = pytest.mark.skipif(
    ORT_VERSION < (1, 32), reason="the builder emits operators that this version cannot load"
)
MEMORY_BUDGET_BYTES = 1 << 30
MODELS = [(name, precision) for name in ("lfm2", "qwen3.5") for precision in ("fp32", "int4")]
TOKEN_IDS = np.random.default_rng(0).integers(VOCABULARY, size=41).astype(np.int32)
# Each request scores one token. The second sequence forks from the first.
REQUESTS = [
    Request(tokens[: end + 1], end)
    for tokens in (TOKEN_IDS, np.concatenate([TOKEN_IDS[:9], TOKEN_IDS[-12:]]))
    for end in range(1, len(tokens))
]
# The mean error of one token's log-prob, in nats.
TOLERANCES = {"fp32": 1e-5, "fp16": 3e-3, "int4": 0.05, "q4f16": 0.05}


def get_graph_path(model_factory, name, precision):
    options = ["exclude_embeds=false"] * (name == "qwen3.5")
    provider = "dml" if precision == "fp16" else "cpu"  # the CPU's fp16 Qwen3.5 graph is invalid
    directory = model_factory.get_genai_export(name, precision, *options, provider=provider)
    return directory / "model.onnx"


@pytest.fixture(scope="module")
def load_model(tmp_path_factory):
    """Return a function that rewrites and validates a graph in this process."""

    @functools.cache
    def load(graph_path, kernels=None):
        directory, isa = tmp_path_factory.mktemp("packed"), choose_instruction_set(kernels)
        metadata = write_packed_graphs(source := open_graph(graph_path), directory, isa)
        assert metadata.get("fallback_reason") is None
        assert validate_rewrite(source, directory, metadata) is None
        return PackedModel(directory / "body.onnx", directory / "head.onnx", metadata)

    return load


def open_decoder(graph_path):
    source = open_graph(graph_path)
    session = open_model_session(source, create_session_options(1), Provider())
    return Decoder(session, source.config, Provider())


def open_plain_engine(graph_path):
    graph_info = open_graph(graph_path).graph_info
    return PlainEngine(open_decoder(graph_path), Provider(), graph_info, MEMORY_BUDGET_BYTES)


def assert_matches_stock_runtime(model, graph_path, tolerance):
    actual = score_groups(PackedEngine(model, 1, MEMORY_BUDGET_BYTES), [REQUESTS])
    expected = score_groups(open_plain_engine(graph_path), [REQUESTS])
    assert np.abs(np.subtract(actual, expected)).mean() < tolerance


@pytest.mark.parametrize(("name", "precision"), [*MODELS, ("lfm2", "fp16"), ("qwen3.5", "fp16")])
def test_scores_match_stock_runtime(model_factory, load_model, name, precision):
    path = get_graph_path(model_factory, name, precision)
    assert_matches_stock_runtime(load_model(path), path, TOLERANCES[precision])


def test_fused_delta_net_matches_stock_runtime(model_factory, load_model):
    """The builder's graph for CUDA has a float32 recurrent state and a float16 KV cache."""
    directory = model_factory.get_genai_export("qwen3.5", "int4", provider="cuda")
    path = directory / "model.onnx"
    assert "GatedDeltaNet" in {node.op_type for node in read_proto(path).graph.node}
    assert_matches_stock_runtime(load_model(path), path, TOLERANCES["fp16"])


@pytest.mark.parametrize("name", ["lfm2", "qwen3.5"])
def test_int4_replies_differ_between_engines_only_by_int8_rounding(
    model_factory, load_model, tmp_path, name
):
    """int8 activations amplify last-bit differences, which can reverse two nearly equal logits."""
    path, prompts = get_graph_path(model_factory, name, "int4"), make_random_prompts(4, 24)
    engine = PackedEngine(load_model(path), 1, MEMORY_BUDGET_BYTES)
    decoder, completions = (
        open_decoder(path),
        generate_completions(engine, prompts, SamplingParams()),
    )
    for prompt, completion in zip(prompts, completions, strict=True):
        input_ids = np.int64([[*prompt.tokens, *completion.tokens[:-1]]])
        logits = decoder.forward(input_ids)[0].numpy()[0, len(prompt.tokens) - 1 :]
        margins = logits.max(1) - logits[range(len(logits)), completion.tokens]
        assert margins.max() < 3 * TOLERANCES["int4"]

    directory = shutil.copytree(path.parent, tmp_path / "model")
    with graphs.edit_model(directory) as model:
        disable_attributes(model, INT8_ACTIVATION_ATTRIBUTES)
    model = load_model(path := directory / "model.onnx")
    assert_matches_stock_runtime(model, path, TOLERANCES["fp32"])
    actual, expected = (
        generate_completions(engine, prompts, SamplingParams())
        for engine in (PackedEngine(model, 1, MEMORY_BUDGET_BYTES), open_plain_engine(path))
    )
    assert actual == expected


@pytest.mark.parametrize("kernels", [isa.name for isa in get_instruction_sets()[1:]])
def test_other_instruction_sets_match_stock_runtime(model_factory, load_model, kernels):
    path = get_graph_path(model_factory, "qwen3.5", "fp32")
    assert_matches_stock_runtime(load_model(path, kernels), path, TOLERANCES["fp32"])


@pytest.mark.parametrize("variant", ["fp32", "fp16", "q4f16"])
def test_community_layout_matches_stock_runtime(model_factory, load_model, tmp_path, variant):
    source = model_factory.get_genai_export("lfm2", "int4" if variant == "q4f16" else "fp32")
    unfuse_convolutions(source := shutil.copytree(source, tmp_path / "source"))
    path = write_layout(source, tmp_path / "model", variant)
    assert_matches_stock_runtime(load_model(path), path, TOLERANCES[variant])


def test_qwen3_5_matches_transformers_in_both_formats(model_factory, load_model):
    path = get_graph_path(model_factory, "qwen3.5", "fp32")
    engine = PackedEngine(load_model(path), 1, MEMORY_BUDGET_BYTES)
    prompts = make_random_prompts(3, 12)
    completions = generate_completions(engine, prompts, SamplingParams())
    assert completions == generate_completions(open_plain_engine(path), prompts, SamplingParams())

    tokens = np.int32([*prompts[0].tokens, *completions[0].tokens])
    checkpoint = model_factory.get_checkpoint("qwen3.5")
    [expected] = call_genai_worker("compute_logprobs", checkpoint, [tokens.tolist()])
    requests = [Request(tokens[: end + 1], end) for end in range(1, len(tokens))]
    assert_same_scores(score_groups(engine, [requests]), [expected])


@pytest.mark.parametrize(("name", "precision"), MODELS)
def test_scores_are_bit_identical_for_any_batch_step_or_thread_count(
    model_factory, load_model, monkeypatch, name, precision
):
    model, groups = (
        load_model(get_graph_path(model_factory, name, precision)),
        make_random_groups(12),
    )
    engine = PackedEngine(model, 1, MEMORY_BUDGET_BYTES)
    expected = [[score_groups(engine, [[request]])[0][0] for request in group] for group in groups]
    for thread_count, max_batch_tokens, max_step_tokens in (
        (2, 100, 1000),
        (3, 5000, 5000),
        (1, 5000, 23),
    ):
        monkeypatch.setattr(packed_engine, "_MAX_STEP_TOKENS", max_step_tokens)
        engine = PackedEngine(model, thread_count, MEMORY_BUDGET_BYTES, max_batch_tokens)
        assert score_groups(engine, groups) == expected


@pytest.mark.parametrize(("name", "precision"), MODELS)
def test_completion_is_independent_of_batch_preemption_and_resumption(
    model_factory, load_model, name, precision
):
    model = load_model(get_graph_path(model_factory, name, precision))
    all_prompts = make_random_prompts(4, 100) + make_random_prompts(26, 6)[4:]

    def generate_with_limits(prompts, thread_count=1, block_count=10_000, **options):
        engine = PackedEngine(model, thread_count, MEMORY_BUDGET_BYTES)
        budget_bytes = block_count * BLOCK_SIZE * model.bytes_per_slot + 5 * model.bytes_per_state
        engine._limits = ResourceLimits(thread_count, budget_bytes, 0, 7, 15)
        return generate_completions(engine, prompts, SamplingParams(0.8, 0.95), **options)

    batched = generate_with_limits(all_prompts, thread_count=2)
    assert batched[:3] == [generate_with_limits([prompt])[0] for prompt in all_prompts[:3]]
    throughput = Throughput()
    assert generate_with_limits(all_prompts[:4], 1, 6, throughput=throughput) == batched[:4]
    assert throughput.evictions
    partial_outputs = {index: batched[index].tokens[:-4] for index in (1, 3)}
    assert generate_with_limits(all_prompts[:4], partial_outputs=partial_outputs) == batched[:4]


def test_greedy_completion_is_the_argmax_of_scoring(model_factory, load_model):
    """Scoring keeps no state between calls, so it is independent of generation's state handling."""
    model = load_model(get_graph_path(model_factory, "qwen3.5", "int4"))
    engine, prompts = PackedEngine(model, 1, MEMORY_BUDGET_BYTES), [Prompt(TOKEN_IDS, 20, (0, 0))]
    [completion] = generate_completions(engine, prompts, SamplingParams())
    request = Request(np.int32([*TOKEN_IDS, *completion.tokens]), len(TOKEN_IDS))
    [batch] = engine.score([[request]])
    assert len(completion.tokens) > 1 and batch[0][0].is_greedy


def test_unsupported_state_falls_back_with_the_reason(model_factory, evaluate_model, tmp_path):
    source = get_graph_path(model_factory, "qwen3.5", "fp32").parent
    directory = shutil.copytree(source, tmp_path / "model")
    with graphs.edit_model(directory) as model:
        [node] = (node for node in model.graph.node if node.op_type == "LinearAttention")
        [rule] = (attribute for attribute in node.attribute if attribute.name == "update_rule")
        rule.s = b"gated"
    result = evaluate_model(directory, limit=1)
    assert result["engine"] == "plain"
    assert "'update_rule' = 'gated' (pass lower_recurrent_layers" in result["warnings"][0]
