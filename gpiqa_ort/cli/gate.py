"""The flags that turn a comparison's verdicts into an exit status."""

import sys
from typing import Annotated, Any

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.options.definition import Option

GATE_FAILURE_STATUS = 3
FailIfWorseFlag = Annotated[
    bool, Option("Exit with status 3 if any candidate is worse.", panel="Verdict")
]
FailUnlessEquivalentFlag = Annotated[
    bool,
    Option("Exit with status 3 unless every candidate is equivalent or better.", panel="Verdict"),
]


def enforce_gate(
    result: dict[str, Any] | None, fail_if_worse: bool, fail_unless_equivalent: bool
) -> None:
    """`result` is that of `compare`, or None if a sweep had only one model."""
    if not fail_if_worse and not fail_unless_equivalent:
        return
    if result is None:
        raise GpiqaError(
            "one model has no verdict to check; give --fail-if-worse and --fail-unless-equivalent "
            "at least two models or precisions"
        )
    failing_verdicts = {"worse", "cannot tell"} if fail_unless_equivalent else {"worse"}
    if any(
        collection["verdict"] in failing_verdicts
        for comparison in result["comparisons"]
        for collection in (comparison, *comparison["reported_apart"])
    ):
        sys.exit(GATE_FAILURE_STATUS)
