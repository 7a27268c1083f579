"""The pipeline's entry points, and the difference between an unsupported graph and a bug."""

import itertools
import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from gpiqa_ort import GpiqaError
from gpiqa_ort.engine import loading
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.graph import ir_utils, pipeline
from gpiqa_ort.graph.batching.pipeline import write_batched_graphs
from gpiqa_ort.graph.errors import GraphPassError
from gpiqa_ort.graph.ir_utils import GROUP_QUERY_ATTENTION
from gpiqa_ort.graph.pipeline import GraphPass, load_fused_model, write_packed_graphs
from gpiqa_ort.graph.storage import load_graph
from gpiqa_ort.kernels import choose_instruction_set, get_instruction_sets
from gpiqa_ort.model.directory import open_graph
from tests.graph.builder import CONFIG, CONTEXT_LIMIT, list_op_types
from tests.graph.decoders import build_fused_decoder, build_traced_decoder

HEAD_SIZE_8 = {"past, 16]": "past, 8]", "total, 16]": "total, 8]"}


@pytest.fixture
def save_source(tmp_path):
    def save(proto):
        model_directory = tmp_path / "model"
        model_directory.mkdir()
        config = {
            "num_attention_heads": CONFIG.head_count,
            "max_position_embeddings": CONTEXT_LIMIT,
        }
        (model_directory / "config.json").write_text(json.dumps(config), "utf-8")
        (model_directory / "tokenizer.json").write_text("{}", "utf-8")
        onnx.save(proto, model_directory / "model.onnx")
        return open_graph(model_directory / "model.onnx")

    return save


@pytest.fixture
def rewrite(save_source, tmp_path):
    return lambda proto: write_packed_graphs(save_source(proto), tmp_path, choose_instruction_set())


def install_failing_pass(monkeypatch, error):
    def failing_pass(state):
        raise error

    monkeypatch.setattr(pipeline, "PASSES", (GraphPass(failing_pass, in_export=True),))


@pytest.mark.parametrize("isa", get_instruction_sets(), ids=lambda isa: isa.name)
def test_matmuls_are_lowered_only_with_a_gemm_kernel(save_source, tmp_path, isa):
    result = write_packed_graphs(save_source(build_traced_decoder(window_size=5)), tmp_path, isa)
    assert result == {"floats_per_slot": 64, "vocabulary_size": 40, "window_sizes": [5]}
    for name in ("body.onnx", "head.onnx"):
        matmuls = set(list_op_types(load_graph(tmp_path / name).graph)) & {"Linear", "MatMul"}
        assert matmuls == {"Linear" if isa.nr else "MatMul"}


def test_fallback_names_the_pass_and_the_node(rewrite):
    result = rewrite(build_traced_decoder({"Mul (raw_scores": "Add (raw_scores"}))
    reason = "the attention scores have a bias, such as ALiBi"
    assert result == {"fallback_reason": f"{reason} (pass fuse_attention, Add node 'scores')"}


def test_unsupported_precision_falls_back(rewrite):
    nodes = {"q = MatMul": "a, b, c = DynamicQuantizeLinear (x) q = MatMul"}
    result = rewrite(build_traced_decoder(nodes))
    assert "dynamic-int8 graphs (pass check_precision)" in result["fallback_reason"]


@pytest.mark.parametrize("storage", ["initializer", "constant node"])
def test_sparse_tensor_falls_back(rewrite, storage):
    proto = build_fused_decoder({"Add (x, projected)": "Add (offset, projected)"})
    values = onnx.numpy_helper.from_array(np.float32([1]), "offset")
    tensor = onnx.helper.make_sparse_tensor(
        values, onnx.numpy_helper.from_array(np.int64([0])), [32]
    )
    if storage == "initializer":
        proto.graph.sparse_initializer.append(tensor)
    else:
        node = onnx.helper.make_node("Constant", [], ["offset"], sparse_value=tensor)
        proto.graph.node.insert(0, node)
    assert "pass load_graph" in rewrite(proto)["fallback_reason"]


@pytest.mark.parametrize(
    ("write_graphs", "target"),
    [(write_packed_graphs, choose_instruction_set()), (write_batched_graphs, ["float32"])],
)
def test_malformed_graph_is_a_load_error_and_not_a_bug(save_source, tmp_path, write_graphs, target):
    source = save_source(build_fused_decoder({"kv_num_heads = 2,": ""}))
    with pytest.raises(GpiqaError, match=r"could not load .*model\.onnx") as caught:
        write_graphs(source, tmp_path, target)
    assert not isinstance(caught.value, GraphPassError)


def test_unexpected_exception_names_the_pass_and_is_not_cached(save_source, monkeypatch):
    source, runtime = (
        save_source(build_fused_decoder()),
        RuntimeOptions(threads=1).resolve_defaults(),
    )
    with monkeypatch.context() as patch:
        install_failing_pass(patch, KeyError("missing"))
        with pytest.raises(GraphPassError, match=r"failing_pass \(KeyError .*--engine plain"):
            loading.load_engine(source, runtime)
    assert loading.load_engine(source, runtime).fallback_reason is None


@pytest.mark.parametrize("error", [OSError("disk full"), MemoryError()])
def test_host_errors_propagate(rewrite, monkeypatch, error):
    install_failing_pass(monkeypatch, error)
    with pytest.raises(type(error)):
        rewrite(build_fused_decoder())


@pytest.mark.parametrize(
    ("replacements", "attention_op_type"),
    [
        ({}, GROUP_QUERY_ATTENTION),
        ({"Mul (raw_scores": "Add (raw_scores"}, "Softmax"),
        (HEAD_SIZE_8, "Softmax"),  # the stock kernel needs a multiple of 16 with rotary embeddings
    ],
)
def test_export_fuses_only_supported_attention(save_source, replacements, attention_op_type):
    identity = {"final = Add (x, projected)": "a = Identity (x) final = Add (a, projected)"}
    source = save_source(build_traced_decoder(replacements | identity))
    graph = load_fused_model(source.graph, source.config).graph
    op_types = set(list_op_types(graph))
    assert op_types & {GROUP_QUERY_ATTENTION, "Softmax", "Identity"} == {attention_op_type}
    assert {node.domain for node in graph} <= {"", "com.microsoft"}


def test_packed_rewrite_accepts_any_head_size(rewrite):
    assert rewrite(build_traced_decoder(HEAD_SIZE_8))["floats_per_slot"] == 2 * (8 + 16)


def test_export_does_not_hide_an_unexpected_exception(save_source, monkeypatch):
    source = save_source(build_traced_decoder())
    install_failing_pass(monkeypatch, KeyError("missing"))
    with pytest.raises(GraphPassError, match="failing_pass"):
        load_fused_model(source.graph, source.config)


def test_generated_constant_names_skip_those_of_a_loaded_export(monkeypatch):
    graph = ir.Graph([], [], nodes=[])
    names = []
    for _ in range(2):
        monkeypatch.setattr(ir_utils, "_name_counter", itertools.count())
        names.append(ir_utils.add_constant(graph, [1]).name)
    assert names == ["gpiqa/constant_0", "gpiqa/constant_1"]
