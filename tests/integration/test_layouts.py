"""The graph layouts in docs/models.md, on the packed engine against stock ONNX Runtime."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.quantization import QuantFormat, matmul_bnb4_quantizer, matmul_nbits_quantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

import gpiqa_ort
from bench.drivers.community_layout import write_layout
from gpiqa_ort import GpiqaError
from gpiqa_ort.engine.interface import Request
from gpiqa_ort.engine.packed.engine import PackedEngine
from gpiqa_ort.engine.packed.model import PackedModel
from gpiqa_ort.graph.ir_utils import find_nodes
from gpiqa_ort.graph.pipeline import STOCK_PASSES, run_passes, write_packed_graphs
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.graph.storage import load_graph, save_graph
from gpiqa_ort.kernels import choose_instruction_set
from gpiqa_ort.model.config import read_config
from gpiqa_ort.model.directory import open_graph
from gpiqa_ort.model.session import ORT_VERSION
from gpiqa_ort.model.sources import Repository
from tests.engine.helpers import compute_reference_logprobs, open_engine, score_groups
from tests.support import graphs
from tests.support.environment import TWO_CHOICES, make_item, read_logprobs
from tests.support.model_factory import LONGROPE_THRESHOLD, VOCABULARY, call_genai_worker
from tests.support.oracle import assert_same_scores, compute_logprobs
from tests.support.rewriting import validate_rewrite

TOKEN_IDS = np.random.default_rng(0).integers(VOCABULARY, size=41).astype(np.int32)
REQUESTS = [Request(TOKEN_IDS[: end + 1], end) for end in range(1, len(TOKEN_IDS))]
# The mean error of one token's log-prob, in nats.
FLOAT32_TOLERANCE, FLOAT16_TOLERANCE, INT8_TOLERANCE = 1e-5, 3e-3, 0.05

needs_recent_runtime = pytest.mark.skipif(
    ORT_VERSION < (1, 32),
    reason="this ONNX Runtime version cannot load the graph, or lacks a fusion",
)


def compute_stock_logprobs(graph_path):
    """Score `TOKEN_IDS` in one forward pass, with ONNX Runtime's default options."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(graph_path, options)
    length = len(TOKEN_IDS) - 1
    step_inputs = {
        "input_ids": np.int64([TOKEN_IDS[:-1]]),
        "attention_mask": np.ones((1, length), np.int64),
        "position_ids": np.arange(length)[None],
        "use_cache_branch": np.array([False]),
        "num_logits_to_keep": np.array(0),
        "rope_context_length": np.array(length),
    }
    inputs = {}
    for info in session.get_inputs():
        if info.name in step_inputs:
            inputs[info.name] = step_inputs[info.name]
        else:
            dtype = np.float16 if "16" in info.type else np.float32
            inputs[info.name] = np.zeros((1, info.shape[1], 0, 16), dtype)
    logits = session.run(["logits"], inputs)[0][0].astype(np.float64)
    return logits[range(length), TOKEN_IDS[1:]] - np.logaddexp.reduce(logits, -1)


@pytest.fixture
def traced_llama(model_factory, tmp_path):
    return shutil.copytree(model_factory.get_optimum_export("llama"), tmp_path / "traced")


@pytest.fixture
def assert_packed(tmp_path):
    """Rewrite in this process. Check the scores and the GEMM, and return the engine."""

    def check(graph_path, tolerance, reference_path=None):
        source, directory = open_graph(graph_path), tmp_path / "packed"
        directory.mkdir()
        isa = choose_instruction_set()
        metadata = write_packed_graphs(source, directory, isa)
        assert "fallback_reason" not in metadata
        assert validate_rewrite(source, directory, metadata) is None
        paths = directory / "body.onnx", directory / "head.onnx"
        op_types = {node.op_type for path in paths for node in onnx.load(path).graph.node}
        assert not isa.nr or not any("MatMul" in op_type for op_type in op_types)

        engine = PackedEngine(PackedModel(*paths, metadata), 1, 64 << 20)
        [actual] = score_groups(engine, [REQUESTS])
        expected = compute_stock_logprobs(reference_path or graph_path)
        assert np.abs(actual - expected).mean() < tolerance
        assert score_groups(engine, [REQUESTS[20:21]]) == [actual[20:21]]  # batch invariance
        return SimpleNamespace(engine=engine, cache_dtype=metadata.get("cache_dtype"))

    return check


@pytest.mark.parametrize(
    ("precision", "variant", "tolerance"),
    [
        ("fp32", "fp32", FLOAT32_TOLERANCE),
        ("fp32", "fp16", FLOAT16_TOLERANCE),
        ("int4", "q4", INT8_TOLERANCE),
        ("int4", "q4f16", INT8_TOLERANCE),
    ],
)
@pytest.mark.parametrize("has_two_files", [False, True])
def test_community_layout(
    model_factory, tmp_path, assert_packed, precision, variant, tolerance, has_two_files
):
    source = model_factory.get_genai_export("llama", precision)
    graph_path = write_layout(source, tmp_path / "model", variant, has_two_files)
    reference_path = write_layout(source, tmp_path / "reference", variant)
    packed = assert_packed(graph_path, tolerance, reference_path)
    assert packed.cache_dtype == ("float16" if variant.endswith("16") else None)


@pytest.mark.parametrize(
    ("precision", "provider", "op_type", "tolerance"),
    [
        ("int4", "webgpu", "MatMulNBits", INT8_TOLERANCE),
        ("fp16", "dml", "RotaryEmbedding", FLOAT16_TOLERANCE),
        pytest.param(
            "fp16", "cpu", "MultiHeadAttention", FLOAT16_TOLERANCE, marks=needs_recent_runtime
        ),
    ],
)
def test_genai_float16_export(
    model_factory, assert_packed, precision, provider, op_type, tolerance
):
    path = model_factory.get_genai_export("llama", precision, provider=provider) / "model.onnx"
    assert op_type in {node.op_type for node in onnx.load(path).graph.node}
    assert assert_packed(path, tolerance).cache_dtype == "float16"


@needs_recent_runtime
def test_plain_engine_runs_a_mask_that_accepts_one_token_after_a_cache(model_factory):
    directory = model_factory.get_genai_export("llama", "fp16")
    requests = [Request(TOKEN_IDS[:length], 1) for length in (10, len(TOKEN_IDS))]
    [actual] = score_groups(open_engine(directory, engine="plain"), [requests])
    expected = compute_stock_logprobs(directory / "model.onnx")
    np.testing.assert_allclose(actual, [expected[:9].sum(), expected.sum()], atol=0.05)


@needs_recent_runtime
@pytest.mark.parametrize("keep_io_types", [False, True])
def test_traced_graph_converted_to_float16(traced_llama, assert_packed, keep_io_types):
    with graphs.edit_model(traced_llama) as model:
        model.CopyFrom(convert_float_to_float16(model, keep_io_types=keep_io_types))
        OnnxModel(model).topological_sort()
    packed = assert_packed(traced_llama / "model.onnx", FLOAT16_TOLERANCE)
    assert packed.cache_dtype == "float16"


def test_graph_merged_by_optimum(traced_llama, assert_packed):
    graphs.merge_with_optimum(traced_llama)
    assert_packed(traced_llama / "model.onnx", FLOAT32_TOLERANCE)


@needs_recent_runtime
def test_qdq_graph_from_the_stock_quantizer(traced_llama, assert_packed):
    with graphs.edit_model(traced_llama) as model:
        quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
            model, block_size=32, quant_format=QuantFormat.QDQ
        )
        quantizer.process()
        model.CopyFrom(quantizer.model.model)
        assert "DequantizeLinear" in {node.op_type for node in model.graph.node}
    assert_packed(traced_llama / "model.onnx", INT8_TOLERANCE)


def test_bnb4_graph_from_the_stock_quantizer(traced_llama, assert_packed):
    with graphs.edit_model(traced_llama) as model:
        quantizer = matmul_bnb4_quantizer.MatMulBnb4Quantizer(model, 1, 64)
        quantizer.process()
        model.CopyFrom(quantizer.model.model)
        assert "MatMulBnb4" in {node.op_type for node in model.graph.node}
    assert_packed(traced_llama / "model.onnx", FLOAT32_TOLERANCE)


@pytest.mark.parametrize("export_method", ["get_export", "get_optimum_export", "get_genai_export"])
def test_graph_saved_by_the_optimizer(model_factory, tmp_path, assert_packed, export_method):
    directory = shutil.copytree(getattr(model_factory, export_method)("llama"), tmp_path / "model")
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(directory / "optimized.onnx")
    ort.InferenceSession(directory / "model.onnx", options)
    assert_packed(directory / "optimized.onnx", FLOAT32_TOLERANCE)


def test_two_files_run_on_both_engines_and_from_a_bundle(model_factory, tmp_path, evaluate_model):
    directory = tmp_path / "model"
    write_layout(model_factory.get_genai_export("llama"), directory, "fp32", has_two_files=True)
    bundle_path = tmp_path / "bundle.zip"
    gpiqa_ort.bundle(directory, TWO_CHOICES, bundle_path, onnx_file="fp32")
    shutil.rmtree(directory)
    for engine in ("packed", "plain"):
        result = evaluate_model(bundle_path, None, engine="auto" if engine == "packed" else engine)
        assert result["engine"] == engine
        expected = compute_logprobs(model_factory.get_checkpoint("llama"))
        assert_same_scores(read_logprobs(result), expected)


@pytest.mark.parametrize("name", ["embed_tokens_q4.onnx", "embed_tokens_q4.onnx_data"])
def test_digest_covers_the_embedding_files(model_factory, tmp_path, name):
    source = model_factory.get_genai_export("llama")
    graph_path = write_layout(source, tmp_path / "model", has_two_files=True)
    digest = open_graph(graph_path).weights_digest
    with (graph_path.parent / name).open("ab") as file:
        file.write(onnx.ModelProto(doc_string="changed").SerializeToString())
    assert open_graph(graph_path).weights_digest != digest


def test_hub_download_has_only_the_matching_embedding_files(model_factory, tmp_path):
    remote, local = tmp_path / "remote", tmp_path / "local"
    write_layout(model_factory.get_genai_export("llama"), remote, has_two_files=True)
    (remote / "onnx/embed_tokens.onnx").touch()

    def download(names):
        for name in names:
            shutil.copy(remote / name, local / name)
        return local

    (local / "onnx").mkdir(parents=True)
    names = [path.relative_to(remote).as_posix() for path in remote.rglob("*.*")]
    model = Repository("org/model", names, download, "commit").open_onnx("q4", None)
    assert sorted(model.weight_files) == sorted((local / "onnx").iterdir())
    assert len(model.weight_files) == 4


def test_missing_embedding_file_is_named_in_error(model_factory, tmp_path, evaluate_model):
    source = model_factory.get_genai_export("llama")
    graph_path = write_layout(source, tmp_path / "model", has_two_files=True)
    (graph_path.parent / "embed_tokens_q4.onnx").unlink()
    with pytest.raises(GpiqaError, match=r"takes inputs_embeds.*embed_tokens_q4\.onnx"):
        evaluate_model(graph_path)


def test_input_past_the_longrope_limit_is_an_error(model_factory, evaluate_model):
    directory = model_factory.get_genai_export("phi3-longrope")
    with pytest.raises(GpiqaError, match=f"longrope .* past {LONGROPE_THRESHOLD}"):
        evaluate_model(directory, [make_item("word " * LONGROPE_THRESHOLD, "yes", "no")])


@pytest.mark.parametrize(
    ("precision", "provider", "tolerance"),
    [
        ("fp32", "cpu", FLOAT32_TOLERANCE),
        ("fp16", "cuda", FLOAT16_TOLERANCE),
        ("fp16", "dml", FLOAT16_TOLERANCE),
    ],
)
def test_longrope_matches_transformers_up_to_its_limit(
    model_factory, assert_packed, precision, provider, tolerance
):
    """The DirectML graph has no If node: it offsets the positions of a long sequence."""
    directory = model_factory.get_genai_export("phi3-longrope", precision, provider=provider)
    assert open_graph(directory / "model.onnx").config.context_limit == LONGROPE_THRESHOLD
    tokens = np.resize(TOKEN_IDS, LONGROPE_THRESHOLD + 1)  # the last token is only a target
    requests = [Request(tokens[: end + 1], end) for end in range(len(tokens) - 8, len(tokens))]
    expected = compute_reference_logprobs(model_factory.get_checkpoint("phi3-longrope"), requests)
    for engine in (
        assert_packed(directory / "model.onnx", tolerance).engine,
        open_engine(directory, engine="plain"),
    ):
        assert (
            np.abs(np.subtract(score_groups(engine, [requests]), expected)).mean() < 3 * tolerance
        )


@needs_recent_runtime
def test_qwen3_5_matches_transformers(model_factory, tmp_path):
    directory = model_factory.get_genai_export("qwen3.5", "fp32", "exclude_embeds=false")
    checkpoint = model_factory.get_checkpoint("qwen3.5")
    [expected] = call_genai_worker("compute_logprobs", checkpoint, [TOKEN_IDS.tolist()])
    state = RewriteState(load_graph(directory / "model.onnx"), read_config(directory))
    run_passes(state, STOCK_PASSES)
    assert not find_nodes(state.graph, "MRotaryEmbedding")
    rewritten_directory = shutil.copytree(directory, tmp_path / "rewritten")
    save_graph(state.model, rewritten_directory / "model.onnx")
    for path in (directory, rewritten_directory):
        [actual] = score_groups(open_engine(path, engine="plain"), [REQUESTS])
        assert_same_scores(actual, expected)
