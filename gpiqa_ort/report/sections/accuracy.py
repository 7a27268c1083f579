"""The sections on accuracy: by group of languages, and beside the published results."""

from gpiqa_ort.analysis.published import load_published_tables, match_published_results
from gpiqa_ort.analysis.summary import CollectionSummary
from gpiqa_ort.benchmark.languages import get_language_metadata
from gpiqa_ort.report import rows
from gpiqa_ort.report.charts import Estimate, draw_dot_chart, fits_dot_chart, label_languages
from gpiqa_ort.report.data import MIN_LANGUAGE_ITEM_COUNT, ReportData, count_largest_language
from gpiqa_ort.report.results_json import serialize_published_match
from gpiqa_ort.report.sections.section import Section
from gpiqa_ort.report.tables import Table, format_count


def build_accuracy_section(data: ReportData) -> Section | None:
    summaries = {
        f"{entry.name} ({summary.label})" if index else entry.name: summary
        for entry in data.entries
        for index, summary in enumerate(entry.summary.collections)
    }
    if not summaries:
        return None
    chance = next(iter(summaries.values())).chance
    tables, charts = [], []
    for grouping, group_column in rows.GROUP_COLUMNS.items():
        title = f"Accuracy by {group_column}"
        table_rows = [
            {"run": name} | row
            for name, summary in summaries.items()
            for row in rows.format_accuracy_rows(summary, grouping)
        ]
        if table_rows:
            tables.append(Table.from_rows(title, table_rows))
        series = {
            name: {
                group: Estimate(statistics.accuracy, statistics.interval)
                for group, statistics in summary.get_groups(grouping).items()
                if count_largest_language(summary) >= MIN_LANGUAGE_ITEM_COUNT
            }
            for name, summary in summaries.items()
        }
        if fits_dot_chart(series):
            labelled = label_languages(series) if grouping == "languages" else series
            charts.append(draw_dot_chart(title, "accuracy, % (dashed: chance)", labelled, chance))
    paragraphs = [f"{name}: {_describe_collection(summary)}" for name, summary in summaries.items()]
    codes = {code for summary in summaries.values() for code in summary.languages}
    if any(get_language_metadata(code).model_labelled for code in codes):
        paragraphs.append(
            "The regions and families of varieties that are new in v1 are model-labelled."
        )
    return Section("Accuracy", paragraphs, tables, charts, expanded_table_count=0)


def _describe_collection(summary: CollectionSummary) -> str:
    text = f"{rows.COLLECTION_TITLES[summary.label]}, {summary.counts.total:,} items."
    item_count = min(group.counts.total for group in summary.languages.values())
    if item_count < MIN_LANGUAGE_ITEM_COUNT:
        items = format_count(item_count, "item")
        return f"{text} The accuracy of a language with {items} is mostly noise."
    if summary.language_count == 1:
        return text
    return (
        f"{text} Its best and worst languages are {summary.gap.points:.1f} points apart; noise "
        f"alone would give {summary.gap.expected_points:.1f}."
    )


def build_text_section(data: ReportData) -> Section | None:
    table_rows = [
        {"run": entry.name} | row
        for entry in data.entries
        if entry.summary.text
        for row in rows.format_text_rows(entry.summary.text)
    ]
    if not table_rows:
        return None
    paragraph = "Text has no accuracy. Fewer bits per byte means that it is predicted better."
    return Section("Unlabelled text", [paragraph], [Table.from_rows("Text", table_rows)])


def build_published_section(data: ReportData) -> Section | None:
    if not any(entry.summary.collections for entry in data.entries):
        return None
    published = load_published_tables()
    table_rows = []
    for entry in data.entries:
        scoring = entry.run.manifest.settings
        matches = match_published_results(published.results, scoring, entry.summary)
        matches.sort(key=lambda match: -match.published_accuracy)
        match_rows = rows.format_published_rows(map(serialize_published_match, matches))
        table_rows += [{"run": entry.name} | row for row in match_rows]
    paragraph = (
        f"{published.attribution}. Both sides are averaged over the varieties that they share."
        if table_rows
        else "None can be set beside these runs. That takes official files of a known version "
        "(--data global-piqa, or a directory from gpiqa fetch), whole, with the paper's settings."
    )
    tables = [Table.from_rows("Published", table_rows)] if table_rows else []
    return Section(
        "Published figures", [paragraph], tables, expanded_table_count=int(len(table_rows) < 20)
    )
