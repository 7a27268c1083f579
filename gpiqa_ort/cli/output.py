"""Print a workflow's result."""

import json
import os
from collections.abc import Mapping
from pathlib import Path


def print_result(
    result: Mapping[str, object], view_builder: str | None, output_path: Path | None = None
) -> None:
    """Print `result` with the function `view_builder` of `report.terminal`, or as JSON if None.

    Print nothing if `output_path` is standard output, which holds the output file's content.
    """
    if output_path and _is_standard_output(output_path):
        return
    if view_builder is None:
        print(json.dumps(result, indent=1))
        return
    from gpiqa_ort.report import terminal  # imports rich, which JSON output does not need

    print(terminal.render_view(getattr(terminal, view_builder)(result)))


def _is_standard_output(path: Path) -> bool:
    try:
        return os.path.samestat(path.expanduser().stat(), os.fstat(1))
    except OSError:
        return False
