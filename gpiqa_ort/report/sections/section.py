"""The content of one section of the page."""

from dataclasses import dataclass, field

from gpiqa_ort.report.charts import Chart
from gpiqa_ort.report.tables import Table


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: list[str]
    tables: list[Table]
    charts: list[Chart] = field(default_factory=list)
    expanded_table_count: int = 1  # the other tables are collapsed, below the paragraphs
