"""Options that select a model and its tokenizer."""

import functools
from collections.abc import Sequence
from typing import Annotated, TypedDict

from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.options.definition import Option

EFFORTS = ("normal", "high")  # the first is the default
_quantization = functools.partial(Option, panel="Quantization")
_option = functools.partial(Option, panel="Model")
_OnnxFile = Annotated[str | None, _option("One of several ONNX files, such as q4.")]
_Activations = Annotated[
    str | None,
    _option("fp32 or fp16, for int8 and int4 weights. The default is fp16 with a GPU --provider."),
]


class ModelFileKwargs(TypedDict, total=False):
    """The options that select files, so a bundle preserves their effect."""

    precision: Annotated[
        str | None, _option("fp32 (default), fp16, int8 or int4, for a checkpoint.")
    ]
    activations: _Activations
    onnx_file: _OnnxFile
    bundled: Annotated[str | None, _option("The name of one of a bundle's models.")]
    tokenizer: Annotated[PathLike | None, _option("A tokenizer.json, its directory, or a Hub id.")]


class ModelKwargs(ModelFileKwargs, total=False):
    add_bos: Annotated[
        bool | None,
        _option("Override whether prompts start with BOS.", flag="--add-bos/--no-add-bos"),
    ]


class ExportKwargs(TypedDict, total=False):
    """The options that `export` and `sweep` share."""

    target_kl: Annotated[
        float | None,
        _quantization("Export the smallest file within this KL on held-out text, such as 0.05."),
    ]
    effort: Annotated[
        str | None, _quantization("normal (default), or high: a slower export with a lower KL.")
    ]
    calibration: Annotated[
        PathLike | Sequence[PathLike] | None,
        _quantization(
            "Also calibrate on this document, or table with a text column. Repeatable.", parse=list
        ),
    ]
    quick: Annotated[
        bool, _quantization("Round int4 weights to nearest, with no calibration.", False)
    ]
    activations: _Activations
    onnx_file: _OnnxFile


class TargetSizeKwargs(TypedDict, total=False):
    target_size: Annotated[
        str | int | None, _quantization("Export the best file within this size, such as 110MB.")
    ]


class TargetSizeListKwargs(TypedDict, total=False):
    sizes: Annotated[
        str | int | Sequence[str | int] | None,
        _quantization(
            "Export at each size, beside fp32: 92MB,106MB or a range such as 90MB-150MB.",
            parse=list,
        ),
    ]
