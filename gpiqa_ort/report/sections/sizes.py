"""The curve of KL against file size, for a report with several quantizations of one checkpoint."""

from gpiqa_ort.report.charts import Estimate, draw_size_curve
from gpiqa_ort.report.data import ReportData
from gpiqa_ort.report.sections.section import Section

_MIN_PLOTTED_KL = 1e-5  # the axis is logarithmic, so a copy of the origin is not plotted
_MIN_POINT_COUNT = 2


def build_sizes_section(data: ReportData) -> Section | None:
    points, worst_languages = {}, {}
    for entry in data.entries:
        headline = entry.comparison.headline if entry.comparison else None
        if not headline or not headline.overall.kl:
            continue
        for run, kl in (
            (data.entries[0], headline.overall.baseline_kl),
            (entry, headline.overall.kl),
        ):
            if kl and kl.mean >= _MIN_PLOTTED_KL:
                points[run.name] = (run.model.size_bytes / 1e6, Estimate(kl.mean, kl.interval))
        if len(means := [row.kl.mean for row in headline.languages.values() if row.kl]) > 1:
            worst_languages[entry.name] = max(means)
    if len(points) < _MIN_POINT_COUNT:
        return None
    selected = data.recommendation.selected if data.recommendation else None
    recommended_name = selected.candidate.name if selected else None
    title = f"{recommended_name} is recommended" if selected else "No run qualifies"
    origin = data.reference.directory.name if data.reference else data.entries[0].name
    paragraph = (
        f"KL is how far a file's next-token probabilities are from those of {origin}; lower is "
        "better. The limit applies to each language too, so a file below the line can still be "
        "worse in one language, or by another measure in the summary."
    )
    chart = draw_size_curve(
        title, points, data.thresholds.max_kl, worst_languages, recommended_name
    )
    return Section("Size against KL", [paragraph], [], [chart])
