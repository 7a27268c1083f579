"""Builds the content of gpiqa_ort/analysis/published.json from the authors' two CSV tables."""

import csv
from collections import defaultdict
from statistics import fmean

from gpiqa_ort.analysis.published import PublishedResult, PublishedTables

_ATTRIBUTION = "Figures by Chang et al., Global PIQA, arXiv:2510.24081, under CC BY-SA 4.0"


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def read_authors_tables(language_table_path, split_table_path):
    entries = defaultdict(list)
    for row in read_csv_rows(language_table_path):
        metric = "exact_match" if row["eval_type"] == "generation" else "acc_bytes"
        entries[row["model"], metric].append((row["language"], round(100 * float(row["acc"]))))
    languages = sorted({code for pairs in entries.values() for code, _ in pairs})
    results = []
    for (model, metric), pairs in entries.items():
        accuracies = dict(pairs)
        if len(accuracies) < len(pairs):
            continue  # two models are listed twice, with conflicting values
        mean_accuracy = round(fmean(accuracies.values()), 2)
        language_accuracies = list(map(accuracies.get, languages))
        results.append(
            PublishedResult(
                model, "v0.1", "nonparallel", metric, mean_accuracy, language_accuracies
            )
        )
    for row in read_csv_rows(split_table_path):
        metric, accuracy = row["metric_used"].split(",")[0], round(100 * float(row["acc"]), 2)
        results.append(PublishedResult(row["model_id"], "v1", row["split"], metric, accuracy))
    return PublishedTables(_ATTRIBUTION, languages, results)
