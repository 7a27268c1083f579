"""Display names of languages."""

from collections import Counter
from collections.abc import Iterable

from gpiqa_ort.benchmark.languages import get_language_metadata


def create_language_labels(codes: Iterable[str]) -> dict[str, str]:
    """Return the name of each of `codes`, with the code appended if several share that name."""
    names = {code: get_language_metadata(code).name for code in codes}
    name_counts = Counter(names.values())
    return {
        code: name if name_counts[name] == 1 else f"{name} ({code})" for code, name in names.items()
    }
