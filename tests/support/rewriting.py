"""Validation of packed graphs that a test has written or edited."""

from gpiqa_ort.engine.packed.rewriting import probe_rewrite
from gpiqa_ort.engine.validation import compare_probes, probe_source


def validate_rewrite(source, directory, metadata):
    """Return the reason why the graphs in `directory` cannot replace `source`, or None."""
    actual = probe_rewrite(source, directory, metadata, 1)
    return compare_probes(probe_source(source, actual.length, 1), actual)
