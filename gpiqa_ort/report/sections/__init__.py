"""The sections of the HTML page. Each module builds the text, tables and charts of one."""

from gpiqa_ort.report.data import ReportData
from gpiqa_ort.report.sections.accuracy import (
    build_accuracy_section,
    build_published_section,
    build_text_section,
)
from gpiqa_ort.report.sections.changes import build_changes_section
from gpiqa_ort.report.sections.latency import build_latency_section
from gpiqa_ort.report.sections.section import Section
from gpiqa_ort.report.sections.setup import build_setup_section
from gpiqa_ort.report.sections.sizes import build_sizes_section
from gpiqa_ort.report.sections.summary import build_summary_section

_SECTION_BUILDERS = (
    build_sizes_section,
    build_summary_section,
    build_accuracy_section,
    build_text_section,
    build_changes_section,
    build_latency_section,
    build_published_section,
    build_setup_section,
)


def build_sections(data: ReportData) -> list[Section]:
    """Return the sections in page order. A builder returns None if `data` has no input for it."""
    return [section for build_section in _SECTION_BUILDERS if (section := build_section(data))]
