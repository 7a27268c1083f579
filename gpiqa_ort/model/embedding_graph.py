"""Links a decoder that takes `inputs_embeds` to the embedding graph in the file beside it.

transformers.js stores the two apart for models that also take images or audio.
"""

import re
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from gpiqa_ort.model.signature import INPUT_IDS

if TYPE_CHECKING:
    import onnx

_INPUTS_EMBEDS = "inputs_embeds"
_DECODER_STEM_PATTERN = re.compile(r"(?:decoder_model_merged|decoder_model|decoder|model)(_.+)")
_PREFIX = "embed_tokens/"
_LINKED_FILE_KEY = "gpiqa.embedding_file"


def list_embedding_files(decoder: PurePath) -> list[str]:
    """Return the candidate file names: the decoder's variant (such as q4), then the default."""
    match = _DECODER_STEM_PATTERN.fullmatch(decoder.stem)
    return [f"embed_tokens{variant}.onnx" for variant in (*(match.groups() if match else ()), "")]


def find_embedding_graph(decoder: Path) -> Path | None:
    paths = (decoder.parent / name for name in list_embedding_files(decoder))
    return next((path for path in paths if path.is_file()), None)


def needs_embedding_graph(model: "onnx.ModelProto") -> bool:
    return _INPUTS_EMBEDS in (value.name for value in model.graph.input)


def get_linked_file(model: "onnx.ModelProto") -> str | None:
    """Return the `file_name` that `link_embedding_graph` recorded in `model`, if any."""
    entries = (entry for entry in model.metadata_props if entry.key == _LINKED_FILE_KEY)
    return next((str(entry.value) for entry in entries), None)


def link_embedding_graph(
    decoder: "onnx.ModelProto", embedding: "onnx.ModelProto", file_name: str
) -> None:
    """Compute each input of `decoder` that is an output of `embedding`, in place."""
    from onnx import helper

    graph, source = decoder.graph, embedding.graph
    constant_names = {tensor.name for tensor in source.initializer}
    source_inputs = {
        value.name: value for value in source.input if value.name not in constant_names
    }
    if INPUT_IDS not in source_inputs:
        return
    for tensor in source.initializer:
        tensor.name = _PREFIX + tensor.name
    for node in source.node:
        node.name = _PREFIX + node.name if node.name else ""
        for names in (node.input, node.output):
            names[:] = [
                _PREFIX + name if name and name not in source_inputs else name for name in names
            ]

    output_names = {value.name for value in source.output}
    for value in [value for value in graph.input if value.name in output_names]:
        # The two files may have different precisions.
        element_type = value.type.tensor_type.elem_type
        source.node.append(
            helper.make_node("Cast", [_PREFIX + value.name], [value.name], to=element_type)
        )
        graph.input.remove(value)
    input_names = {value.name for value in graph.input}
    graph.input.extend(value for name, value in source_inputs.items() if name not in input_names)
    graph.initializer.extend(source.initializer)
    for index, node in enumerate(source.node):
        graph.node.insert(index, node)
    domains = {opset.domain for opset in decoder.opset_import}
    decoder.opset_import.extend(
        opset for opset in embedding.opset_import if opset.domain not in domains
    )
    decoder.metadata_props.add(key=_LINKED_FILE_KEY, value=file_name)
