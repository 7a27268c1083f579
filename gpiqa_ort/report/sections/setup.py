"""The section on the model, machine, throughput and signature of each run."""

from gpiqa_ort.report.data import ReportData
from gpiqa_ort.report.rows import format_megabytes
from gpiqa_ort.report.sections.section import Section
from gpiqa_ort.report.tables import Table


def build_setup_section(data: ReportData) -> Section | None:
    if not data.entries:
        return None
    table_rows = [
        {
            "run": entry.name,
            "model": str(entry.model),
            "machine": str(entry.run.machine),
            "items/s": f"{entry.summary.rates.items_per_second or 0:.1f}",
            "tokens/s": f"{entry.summary.rates.tokens_per_second or 0:.0f}",
            "peak MB": format_megabytes(entry.run.timing.peak_memory_bytes),
            "signature": entry.run.manifest.signature.replace("|", " | "),
        }
        for entry in data.entries
    ]
    return Section("How each run was made", [], [Table.from_rows("Runs", table_rows)])
