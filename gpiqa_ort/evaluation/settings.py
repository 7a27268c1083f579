"""The validated scoring settings. Every field name is a key of run.json."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gpiqa_ort.common.errors import GpiqaError, require_at_least, require_choice
from gpiqa_ort.options.definition import get_option_fields
from gpiqa_ort.options.scoring import GenerationKwargs

FORMATS = ("completion", "prompted")
METRICS = ("acc_bytes", "acc_norm", "acc")


@dataclass(frozen=True)
class Generation:
    """Settings of the prompted format. The defaults are the benchmark's."""

    max_new_tokens: int = 2048
    temperature: float = 0.8
    top_p: float = 0.95
    top_k: int = 0
    seed: int = 0
    ignore_eos: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Scoring:
    format: Literal["completion", "prompted"]
    metric: Literal["acc_bytes", "acc_norm", "acc", "exact_match"]
    generation: Generation | None = None


def create_scoring(format: str, metric: str | None, options: Mapping[str, Any]) -> Scoring:
    """Validate the scoring options. Of `options`, only those of GenerationKwargs are read."""
    require_choice("format", format, FORMATS)
    fields = get_option_fields(GenerationKwargs)
    overrides = {name: options[name] for name in fields if _is_set(options.get(name))}
    if format == "completion":
        if overrides:
            flag = fields[next(iter(overrides))].flag
            raise GpiqaError(f"{flag} is for the prompted format; add --format prompted")
        require_choice("metric", metric := metric or METRICS[0], METRICS)
        return Scoring("completion", metric)  # type: ignore[arg-type]
    if metric not in {None, "exact_match"}:
        raise GpiqaError("--metric is for the completion format; omit it")
    return Scoring("prompted", "exact_match", _create_generation(overrides))


def _is_set(value: object) -> bool:
    """Return False for None, a flag that is off and an empty mapping. The number 0 is set."""
    return value is not None and value is not False and value != {}


def _create_generation(overrides: dict[str, Any]) -> Generation:
    for name, minimum in {"max_new_tokens": 1, "temperature": 0, "top_k": 0, "seed": 0}.items():
        require_at_least(name.replace("_", "-"), overrides.get(name), minimum)
    # Equal values, such as 0 and 0.0, must give one signature.
    converters = {"temperature": float, "top_p": float, "template_variables": dict}
    for name in overrides.keys() & converters.keys():
        overrides[name] = converters[name](overrides[name])
    generation = Generation(**overrides)
    if not 0 < generation.top_p <= 1:
        raise GpiqaError(f"top-p must be above 0 and at most 1; got {generation.top_p}")
    try:
        json.dumps(generation.template_variables, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise GpiqaError(f"template variables must be JSON values ({error})") from error
    return generation
