"""Build small graphs from ONNX text, and run them in ONNX Runtime."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from gpiqa_ort.graph.errors import UnsupportedGraphError
from gpiqa_ort.graph.ir_utils import get_signature
from gpiqa_ort.graph.pipeline import GraphPass, run_passes
from gpiqa_ort.graph.state import RewriteState
from gpiqa_ort.kernels import choose_instruction_set, get_library_path
from gpiqa_ort.model.config import ModelConfig

HIDDEN_SIZE, VOCABULARY_SIZE, CONTEXT_LIMIT = 32, 40, 64
CONFIG = ModelConfig(
    context_limit=CONTEXT_LIMIT,
    context_is_assumed=False,
    head_count=2,
    head_size=16,
    bos_id=0,
    eos_ids=(1,),
)
TOKEN_IDS = np.array([[3, 1, 4, 1, 5, 9, 2]])
_RNG_SEED = 0
_HEADER = '<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>'


def make_weights(**shapes):
    rng = np.random.default_rng(_RNG_SEED)
    return {name: 0.3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def parse_proto(text, initializers):
    """Parse `text`, and name each node after its first output."""
    proto = onnx.parser.parse_model(_HEADER + text)
    for node in proto.graph.node:
        node.name = node.output[0]
    used_names = {name for node in proto.graph.node for name in node.input}
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name)
        for name, array in initializers.items()
        if name in used_names
    )
    return proto


def make_state(proto, **fields):
    isa = choose_instruction_set()
    defaults = {"config": CONFIG, "isa": isa}
    return RewriteState(ir.from_proto(proto), **defaults | fields)


def build_state(nodes, outputs="float[1, n, m] y", **initializers):
    """Return the state of a graph in which `nodes` compute `outputs` from the embeddings `x`."""
    text = f"graph (int64[1, n] input_ids) => ({outputs}) {{"
    text += f"x = Gather (embedding, input_ids) {nodes} }}"
    embedding = make_weights(embedding=(VOCABULARY_SIZE, HIDDEN_SIZE))
    return make_state(parse_proto(text, embedding | initializers))


def apply_passes(state, *functions):
    run_passes(state, map(GraphPass, functions))


def list_op_types(graph):
    return [node.op_type for node in graph]


def run_model(model, inputs):
    """Run `model` on the entries of `inputs` that it declares."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.register_custom_ops_library(str(get_library_path()))
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return session.run(None, {info.name: inputs[info.name] for info in session.get_inputs()})


def make_decoder_inputs(graph, past_length=0):
    signature = get_signature(graph)
    shapes = {
        name: (1, *state_input.get_shape(past_length, CONFIG.head_size))
        for name, state_input in signature.state_inputs.items()
    }
    return signature.make_step_inputs(TOKEN_IDS, past_length) | make_weights(**shapes)


def assert_outputs_preserved(state, *functions, past_length=0, tolerance=1e-5):
    inputs = make_decoder_inputs(state.graph, past_length)
    expected_outputs = run_model(state.model, inputs)
    apply_passes(state, *functions)
    for actual, expected in zip(run_model(state.model, inputs), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_graph_unchanged(state, function):
    expected = ir.to_proto(state.graph)
    apply_passes(state, function)
    assert ir.to_proto(state.graph) == expected


def assert_unsupported(state, function, reason_pattern, node_name):
    with pytest.raises(UnsupportedGraphError, match=reason_pattern) as caught:
        apply_passes(state, function)
    error = caught.value
    assert (error.pass_name, error.node and error.node.name) == (function.__name__, node_name)
