"""Options that select items and control how they are parsed."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, TypedDict

from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.options.definition import Option
from gpiqa_ort.options.parsers import parse_list, parse_mapping

DATA_PANEL = "Items"
_option = functools.partial(Option, panel=DATA_PANEL)


class ReleaseKwargs(TypedDict, total=False):
    split: Annotated[str | None, _option("nonparallel (default) or parallel.")]
    benchmark_version: Annotated[str | None, _option("v1 (default) or v0.1, the paper's.")]


class DataSourceKwargs(ReleaseKwargs, total=False):
    """The data options that `bench` shares with the other commands."""

    languages: Annotated[
        str | Sequence[str], _option("Codes such as eng_latn,deu_latn.", (), parse=parse_list)
    ]
    label_base: Annotated[int | None, _option("0 or 1: the label of the first solution.")]
    columns: Annotated[
        Mapping[str, str] | None,
        _option(
            "NAME=HEADER, such as prompt=question. Repeatable.",
            flag="--column",
            parse=parse_mapping,
        ),
    ]


class DataKwargs(DataSourceKwargs, total=False):
    limit: Annotated[int | None, _option("Only the first N items of each language.")]
    text: Annotated[
        PathLike | Sequence[PathLike] | None,
        _option(
            "Unlabelled text: a document, or a table with a text column. Repeatable.", parse=list
        ),
    ]
