"""Options that determine how items are scored."""

import functools
from collections.abc import Mapping
from typing import Annotated, TypedDict

from gpiqa_ort.options.definition import Option
from gpiqa_ort.options.parsers import parse_json_mapping

_scoring_option = functools.partial(Option, panel="Scoring")
_generation_option = functools.partial(Option, panel="Prompted format")


class GenerationKwargs(TypedDict, total=False):
    """Options of the prompted format. None selects the benchmark's value."""

    max_new_tokens: Annotated[
        int | None, _generation_option("The maximum response length; 2048 by default.")
    ]
    temperature: Annotated[float | None, _generation_option("0.8 by default; 0 is greedy.")]
    top_p: Annotated[float | None, _generation_option("0.95 by default.")]
    top_k: Annotated[int | None, _generation_option("No limit by default.")]
    seed: Annotated[int | None, _generation_option("0 by default.")]
    ignore_eos: Annotated[
        bool, _generation_option("Continue each response up to --max-new-tokens.", False)
    ]
    template_variables: Annotated[
        Mapping[str, object] | None,
        _generation_option(
            "NAME=VALUE, such as enable_thinking=false. Repeatable.",
            flag="--template-var",
            parse=parse_json_mapping,
        ),
    ]


class MetricKwargs(TypedDict, total=False):
    format: Annotated[str, _scoring_option("completion (default) or prompted.", "completion")]
    metric: Annotated[str | None, _scoring_option("acc_bytes (default), acc_norm or acc.")]


class ScoringKwargs(MetricKwargs, GenerationKwargs, total=False):
    pass
