"""genai_config.json, which onnxruntime-genai needs to load a model directory."""

from pathlib import Path

import onnx_ir as ir

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.files import write_json
from gpiqa_ort.common.serialization import Json, read_json, read_optional_json
from gpiqa_ort.graph.ir_utils import GROUP_QUERY_ATTENTION, get_signature
from gpiqa_ort.model.config import GENERATED_LOG_ID, is_genai_config_generated, read_config
from gpiqa_ort.model.signature import ATTENTION_MASK, INPUT_IDS, LOGITS, POSITION_IDS
from gpiqa_ort.model.tokenizer import Tokenizer

GENAI_CONFIG = "genai_config.json"
_STEP_INPUT_NAMES = (INPUT_IDS, ATTENTION_MASK, POSITION_IDS)
_PAST_NAME_TEMPLATES = {
    "past_key_names": "past_key_values.%d.key",
    "past_value_names": "past_key_values.%d.value",
}
_PRESENT_NAME_TEMPLATES = {
    "present_key_names": "present.%d.key",
    "present_value_names": "present.%d.value",
}


class _UnsupportedModelError(Exception):
    """The message says why onnxruntime-genai cannot run the model."""


def write_genai_config(graph: ir.Graph, vocabulary_size: int, directory: Path) -> str | None:
    """Describe `graph`, the model in `directory`, unless it has another exporter's config.

    If onnxruntime-genai cannot run the model, write nothing and return the reason.
    """
    if (directory / GENAI_CONFIG).exists():
        return None
    try:
        write_json(directory / GENAI_CONFIG, _build_config(graph, vocabulary_size, directory))
    except _UnsupportedModelError as error:
        return str(error)
    return None


def select_cuda_provider(directory: Path) -> None:
    """Make the config in `directory` run its graph on CUDA, as the builder's do for fp16."""
    genai_config = read_json(directory / GENAI_CONFIG)
    session_options = genai_config["model"]["decoder"].setdefault("session_options", {})
    session_options["provider_options"] = [{"cuda": {}}]
    write_json(directory / GENAI_CONFIG, genai_config)


def _build_config(graph: ir.Graph, vocabulary_size: int, directory: Path) -> Json:
    config = read_config(directory)
    decoder = _describe_decoder(graph, config.head_size)
    # gpiqa accepts a stop token that the model cannot generate, but onnxruntime-genai does not.
    valid_ids = range(vocabulary_size)
    stop_ids = sorted(filter(valid_ids.__contains__, Tokenizer(directory, config).stop_ids))
    if not stop_ids:
        raise _UnsupportedModelError("the model declares no EOS token in its vocabulary")
    pad_id = read_optional_json(directory / "config.json").get("pad_token_id")
    model = {
        "type": "decoder",  # the generic type; "gpt2" would select another KV cache layout
        "context_length": config.context_limit,
        "vocab_size": vocabulary_size,
        "bos_token_id": config.bos_id,
        "eos_token_id": stop_ids,
        "pad_token_id": pad_id if pad_id in valid_ids else stop_ids[0],
        "decoder": decoder,
    }
    search = {
        "max_length": config.context_limit,
        "past_present_share_buffer": _can_share_kv_buffers(graph),
        "do_sample": False,
        # transformers' defaults, which apply if the caller sets `do_sample`.
        "temperature": 1.0,
        "top_k": 50,
        "top_p": 1.0,
    }
    model = {key: value for key, value in model.items() if value is not None}
    return {"model": model, "search": search}


def _describe_decoder(graph: ir.Graph, default_head_size: int | None) -> Json:
    signature = get_signature(graph)
    if unknown_names := signature.step_inputs.keys() - set(_STEP_INPUT_NAMES):
        raise _UnsupportedModelError(f"the graph has the input {min(unknown_names)!r}")
    states = signature.state_inputs
    if not states:
        raise _UnsupportedModelError("the graph has no KV cache")
    layer_count = len(states) // 2
    expected_names = {
        template % index
        for template in _PAST_NAME_TEMPLATES.values()
        for index in range(layer_count)
    }
    shapes = {state.get_shape(0, default_head_size) for state in states.values()}
    shape = shapes.pop()
    if states.keys() != expected_names or signature.has_recurrent_state or shapes or not shape:
        raise _UnsupportedModelError("the layers do not all have a KV cache of one shape")
    kv_head_count, _, head_size = shape
    return {
        "filename": "model.onnx",
        "session_options": {"log_id": GENERATED_LOG_ID, "provider_options": []},
        "inputs": {name: name for name in signature.step_inputs} | _PAST_NAME_TEMPLATES,
        "outputs": {LOGITS: LOGITS} | _PRESENT_NAME_TEMPLATES,
        "num_hidden_layers": layer_count,
        "num_key_value_heads": kv_head_count,
        "head_size": head_size,
    }


def _can_share_kv_buffers(graph: ir.Graph) -> bool:
    """Only GroupQueryAttention updates a preallocated cache; other nodes read its whole length."""
    state_names = get_signature(graph).state_inputs
    return all(
        node.op_type == GROUP_QUERY_ATTENTION
        for value in graph.inputs
        if value.name in state_names
        for node in value.consumers()
    )


def copy_genai_config(source_path: Path, output_directory: Path) -> None:
    """Copy another exporter's config, with model.onnx as its graph.

    The other settings stay valid, because an export keeps the names and shapes of the KV cache.
    """
    if is_genai_config_generated(source_path):
        return  # it is generated again, because config.json may have changed
    genai_config = read_json(source_path)
    try:
        genai_config["model"]["decoder"]["filename"] = "model.onnx"
    except (KeyError, TypeError) as error:
        raise GpiqaError(f"{source_path} has no model.decoder; correct or delete it") from error
    write_json(output_directory / GENAI_CONFIG, genai_config)
