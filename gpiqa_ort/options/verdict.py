"""The options that decide a comparison's verdict and its recommendation."""

import functools
from collections.abc import Mapping
from typing import Annotated, TypedDict

from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.options.definition import Option

DEFAULT_MARGIN = 1.0
DEFAULT_MAX_DRIFT = 0.02
DEFAULT_MAX_MARGIN_DRIFT = 0.2
DEFAULT_MAX_KL = 0.05
_requirement = functools.partial(Option, panel="Recommendation")
_option = functools.partial(Option, panel="Verdict")


class ThresholdKwargs(TypedDict, total=False):
    max_kl: Annotated[
        float,
        _option("The maximum KL divergence in nats per token; 0.05 by default.", DEFAULT_MAX_KL),
    ]
    margin: Annotated[
        float,
        _option("The equivalence margin in points of accuracy; 1 by default.", DEFAULT_MARGIN),
    ]
    max_drift: Annotated[
        float,
        _option("The maximum log-prob drift in nats per byte; 0.02 by default.", DEFAULT_MAX_DRIFT),
    ]
    max_margin_drift: Annotated[
        float | str,
        _option(
            "The maximum relative change of margins; 0.2, or 20%, by default.",
            DEFAULT_MAX_MARGIN_DRIFT,
        ),
    ]


class RequirementKwargs(TypedDict, total=False):
    max_size: Annotated[
        str | int | None, _requirement("The largest model to recommend, such as 150MB.")
    ]
    max_peak_memory: Annotated[
        str | int | None,
        _requirement("The most memory it may need, such as 1GB; from bench files."),
    ]
    min_decode_rate: Annotated[
        float | None, _requirement("The fewest tokens per second it may decode; from bench files.")
    ]


class DecisionKwargs(ThresholdKwargs, RequirementKwargs, total=False):
    reference: Annotated[
        PathLike | Mapping[str, object] | None,
        _option("The full-precision run from which every run's divergence is measured."),
    ]
