"""Rendering the report as one self-contained HTML file."""

import base64
import hashlib
import math
import re
from collections.abc import Hashable
from pathlib import Path

import jinja2
import msgspec

from gpiqa_ort.analysis.pairing import index_by_content
from gpiqa_ort.benchmark.languages import get_language_metadata
from gpiqa_ort.common.version import __version__
from gpiqa_ort.evaluation.completion import normalize_scores
from gpiqa_ort.evaluation.records import Record
from gpiqa_ort.report.data import ReportData, RunEntry
from gpiqa_ort.report.overview import build_overview
from gpiqa_ort.report.sections.section import Section
from gpiqa_ort.report.tables import escape_unprintable, render_csv, render_markdown

GENERATOR_TAG = '<meta name="generator" content="gpiqa'
_MAX_RESPONSE_LENGTH = 300  # characters kept from the end of a response, which holds the answer
_MIN_SCORE_DIGITS, _MAX_SCORE_DIGITS = 3, 9
_SCORE_UNITS = {
    "acc": "log-prob",
    "acc_norm": "log-prob per character",
    "acc_bytes": "log-prob per byte",
}


def render_page(data: ReportData, sections: list[Section]) -> str:
    environment = jinja2.Environment(
        finalize=_escape_value, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "render_csv": render_csv,
        "render_markdown": render_markdown,
        "encode_data_url": _encode_data_url,
    }
    script = _read_asset("items.js")
    codes = {record.language for entry in data.entries for record in entry.run.records}
    item_data = {
        "runs": [
            (escape_unprintable(entry.name), _SCORE_UNITS.get(entry.run.manifest.settings.metric))
            for entry in data.entries
        ],
        "languages": [(code, get_language_metadata(code).name) for code in sorted(codes)],
        "items": _serialize_items(data.entries),
    }
    return environment.from_string(_read_asset("page.html")).render(
        version=__version__,
        stylesheet=_read_asset("page.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        overview=build_overview(data),
        sections=sections,
        items_json=_encode_script_json(item_data) if data.entries else None,
    )


def _read_asset(name: str) -> str:
    return (Path(__file__).parent / "assets" / name).read_text(encoding="utf-8")


def _escape_value(value: object) -> object:
    """Escape the control characters of every template value that is not marked as safe."""
    return value if hasattr(value, "__html__") else escape_unprintable(value)


def _encode_script_json(value: object) -> str:
    """Encode `value` with no control character, and no "<" that could end its script element."""
    encoded = msgspec.json.encode(value).replace(b"<", rb"\u003c").replace(b"\x7f", rb"\u007f")
    return re.sub(rb"\xc2[\x80-\x9f]", lambda match: rb"\u%04x" % match[0][1], encoded).decode()


def _encode_data_url(text: str, media_type: str) -> str:
    encoded = base64.b64encode(text.encode(errors="backslashreplace")).decode()
    return f"data:{media_type};base64,{encoded}"


def _serialize_items(entries: list[RunEntry]) -> list[object]:
    """Return [language, prompt, solutions, label, is_flipped, outcome per run] for each item.

    A flipped item is correct in one run and incorrect in another. Those are listed first.
    """
    records_by_item: dict[Hashable, list[Record | None]] = {}
    for run_index, entry in enumerate(entries):
        for key, record in index_by_content(entry.run.records).items():
            records_by_item.setdefault(key, [None] * len(entries))[run_index] = record
    metrics = [entry.run.manifest.settings.metric for entry in entries]
    flipped_items: list[object] = []
    stable_items: list[object] = []
    for records in records_by_item.values():
        scored_records = [record for record in records if record]
        is_flipped = len({record.correct for record in scored_records}) > 1
        outcomes = [
            record and _serialize_outcome(record, metric)
            for record, metric in zip(records, metrics, strict=True)
        ]
        items = flipped_items if is_flipped else stable_items
        items.append([*scored_records[0].content, is_flipped, outcomes])
    return flipped_items + stable_items


def _serialize_outcome(record: Record, metric: str) -> tuple[int | None, str]:
    """Return the prediction, and as text the scores or the end of the response that decided it."""
    if (response := record.response) is not None:
        ellipsis = "…" if len(response) > _MAX_RESPONSE_LENGTH else ""
        return record.prediction, ellipsis + response[-_MAX_RESPONSE_LENGTH:]
    logprobs = record.logprobs or ()
    if record.collection == "text":
        [nats_per_byte] = normalize_scores(record.solutions, logprobs, "acc_bytes")
        return None, f"{-nats_per_byte / math.log(2):.3f} bits per byte"
    return record.prediction, _format_scores(normalize_scores(record.solutions, logprobs, metric))


def _format_scores(scores: list[float]) -> str:
    """Format `scores` with enough digits to distinguish the highest from the second highest."""
    second, best = sorted(scores)[-2:]
    digits = _MIN_SCORE_DIGITS
    while (
        digits < _MAX_SCORE_DIGITS
        and second != best
        and round(second, digits) == round(best, digits)
    ):
        digits += 1
    return " / ".join(f"{score:.{digits}f}" for score in scores)
