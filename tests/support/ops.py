"""Run one custom or stock op in a single-node graph, and NumPy references for logits."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from gpiqa_ort.kernels import get_library_path

_OUTPUT_DTYPES = {
    "Linear": [np.float32],
    "Attention": [np.float32],
    "CausalConv": [np.float32],
    "GatedDeltaRule": [np.float32],
    "ReduceLogits": [np.float64, np.int32, np.float32],
    "MatMulNBits": [np.float32],
}


def _make_value_info(name, dtype):
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, None)


def make_op_runner(op_type, inputs, attributes, thread_count=2, constant_indices=()):
    """Return a function that runs the op on its positional arguments.

    `inputs` supply the input types, and None omits an optional input. The inputs at
    `constant_indices` become initializers.
    """
    names = ["" if array is None else f"input{index}" for index, array in enumerate(inputs)]
    present_indices = [index for index, name in enumerate(names) if name]
    variable_indices = [index for index in present_indices if index not in constant_indices]
    graph_inputs = [_make_value_info(names[i], inputs[i].dtype) for i in variable_indices]
    graph_outputs = [
        _make_value_info(f"output{index}", dtype)
        for index, dtype in enumerate(_OUTPUT_DTYPES[op_type])
    ]
    initializers = [
        onnx.numpy_helper.from_array(inputs[index], names[index])
        for index in present_indices
        if index in constant_indices
    ]
    domain = "com.microsoft" if op_type == "MatMulNBits" else "gpiqa"
    output_names = [output.name for output in graph_outputs]
    node = helper.make_node(op_type, names, output_names, domain=domain, **attributes)
    graph = helper.make_graph([node], op_type, graph_inputs, graph_outputs, initializers)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(domain, 1)]
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 4
    options.enable_cpu_mem_arena = False  # so that AddressSanitizer knows each tensor's bounds
    options.register_custom_ops_library(str(get_library_path()))
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=0)
    return lambda *arrays: session.run(None, {names[i]: arrays[i] for i in variable_indices})


def run_op(op_type, inputs, attributes, **options):
    return make_op_runner(op_type, inputs, attributes, **options)(*inputs)


def compute_log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def compute_sampling_distribution(logits, temperature, top_p, top_k):
    """Apply temperature, top-k and top-p by sorting, as transformers does."""
    probs = np.exp(compute_log_softmax(logits / temperature))
    order = np.argsort(-probs, kind="stable")
    probs[order[top_k or len(order) :]] = 0
    probs /= probs.sum()
    probs[order[np.cumsum(probs[order]) - probs[order] >= top_p]] = 0
    return probs / probs.sum()
