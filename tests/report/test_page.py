"""The HTML page, in a real browser."""

import base64
import datetime
import json
import re

import msgspec
import pytest
from playwright.sync_api import sync_playwright

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.languages import get_known_languages
from tests.report.synthetic_inputs import (
    FORMAT_V1,
    make_sketched_records,
    make_text_records,
    write_bench,
    write_precision_run,
)
from tests.report.test_tables import MARKUP
from tests.support.environment import (
    TWO_CHOICES,
    make_item,
    read_records,
    require_program,
    run_gpiqa,
)
from tests.support.published_tables import read_csv_rows
from tests.support.synthetic_runs import (
    PAPER_COVERAGE,
    make_prompted_record,
    make_repeated_records,
    make_scored_record,
    make_scored_records,
    write_run,
)

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"))


@pytest.fixture
def open_page(browser):
    """Yield a function that opens a page. Any console output or network request fails the test."""
    unexpected_events = []
    with browser.new_context(offline=True, viewport=DESKTOP) as context:

        def load_page(path):
            def check_request(request):
                if not request.url.startswith(("data:", path.as_uri())):
                    unexpected_events.append(request.url)

            page = context.new_page()
            for event_name in ("console", "pageerror", "dialog"):
                page.on(event_name, lambda event: unexpected_events.append(str(event)))
            page.on("request", check_request)
            page.goto(path.as_uri())
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            return page

        yield load_page
    assert unexpected_events == []


def test_sweep_renders_the_page_and_reuses_finished_steps(model_factory, tmp_path, open_page):
    markup_path, output_directory = tmp_path / "markup.jsonl", tmp_path / "sweep"
    markup_path.write_text(
        json.dumps(make_item("<!--<script>", "x", "y", language=MARKUP)), "utf-8"
    )
    arguments = [
        "sweep",
        model_factory.get_checkpoint("llama"),
        "--data",
        TWO_CHOICES,
        "--data",
        markup_path,
    ]
    arguments += ["--out", output_directory, "--precisions", "int4,fp32", "--quick"]
    arguments += ["--prompt-lengths", "8", "--new-tokens", "4"]
    lines = run_gpiqa(*arguments).stdout.splitlines()
    assert lines[0].startswith("Ship ") and lines[-1] == f"page: {output_directory}/report.html"
    [header_index] = [index for index, line in enumerate(lines) if "decode tok/s" in line]
    baseline_row, candidate_row = lines[header_index + 1 : header_index + 3]
    assert "baseline" in baseline_row and "fp32" in baseline_row and "int4" in candidate_row
    patterns = ("models/*/*", "runs/*/*", "bench/*")
    step_paths = [path for pattern in patterns for path in output_directory.glob(pattern)]
    modification_times = [path.stat().st_mtime_ns for path in step_paths]
    assert run_gpiqa(*arguments).stdout.splitlines() == lines
    assert [path.stat().st_mtime_ns for path in step_paths] == modification_times

    page = open_page(output_directory / "report.html")
    assert page.locator("section > h2").all_inner_texts()[:4] == [
        "Summary",
        "Accuracy",
        "Changes",
        "Latency",
    ]
    assert page.locator(".heat-map thead th").last.inner_text() == "int4\nagainst fp32"
    assert page.locator("figure img").count() == 9
    assert page.locator(".item").count() == 21
    assert page.locator(".item b, .item img, .item script, td img").count() == 0
    page.fill("#search", "PAPER note")
    text = page.locator(".item").inner_text()
    assert "a <b>paper</b> note" in text and "</script> read it aloud." in text
    page.fill("#search", "arb_arab")
    assert (
        page.locator(".prompt").evaluate("element => getComputedStyle(element).direction") == "rtl"
    )

    rows = read_csv_rows(output_directory / "tables/accuracy-by-language.csv")
    assert f"'{MARKUP}" in {row["language"] for row in rows}


def test_items_are_paginated_with_flipped_items_first(tmp_path, open_page):
    candidate_margins = [-1 if index == 110 else 1 for index in range(120)]
    runs = [
        write_run(tmp_path / "a", make_scored_records([1] * 120), PAPER_COVERAGE),
        write_run(tmp_path / "b", make_scored_records(candidate_margins), PAPER_COVERAGE),
        write_run(tmp_path / "other", [make_scored_record(500, 1)]),
    ]
    report = gpiqa_ort.write_report([run["folder"] for run in runs], tmp_path / "page.html")
    assert "not compared" in report["verdicts"][1]
    page = open_page(tmp_path / "page.html")
    assert page.locator(".prompt").all_inner_texts()[:2] == ["prompt 110", "prompt 0"]
    assert page.locator(".item").count() == 50
    page.click("#more")
    assert page.locator(".item").count() == 100
    page.check("#flips")
    assert page.inner_text("#count") == "1 of 121 items"
    assert page.locator("td", has_text="google/gemma-3-270m").count() >= 2


def test_control_characters_are_escaped_in_html_and_csv(tmp_path, open_page):
    text = "a\x1b[31m\x00\x07\x7f\x9bb"
    record = msgspec.structs.replace(make_scored_record(0, 1, text), prompt=f"{text}\nc")
    run_directory = write_run(tmp_path / "run\x1b", [record], name=text, warnings=[text])["folder"]
    gpiqa_ort.write_report(run_directory, tmp_path / "page.html", tables=tmp_path / "tables")
    for path in (tmp_path / "page.html", *tmp_path.glob("tables/*")):
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", path.read_text("utf-8")), path
    page = open_page(tmp_path / "page.html")
    escaped = r"a\x1b[31m\x00\x07\x7f\x9bb"
    assert page.inner_text(".prompt") == f"{escaped}\nc"
    assert page.inner_text(".item .language") == escaped
    assert escaped in (tmp_path / "tables/accuracy-by-language.csv").read_text("utf-8")


def test_page_lists_and_pairs_each_repeat(tmp_path, open_page):
    run_directories = [
        write_run(tmp_path / name, make_repeated_records(margins))["folder"]
        for name, margins in (("a", [1, 2, 3]), ("b", [1, -2, 3]))
    ]
    gpiqa_ort.write_report(run_directories, tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    assert page.inner_text("#count") == "3 of 3 items"
    assert page.locator(".flip .detail").all_inner_texts() == [
        "log-prob per byte: -1.400 / -1.500",
        "log-prob per byte: -1.600 / -1.500",
    ]
    assert page.locator(".note").all_inner_texts() == [
        f"{name}: repeats of an earlier item, scored as published: 2" for name in "ab"
    ]


@pytest.fixture
def open_report(tmp_path, open_page):
    def write_and_open(inputs, **options):
        gpiqa_ort.write_report(inputs, tmp_path / "page.html", **options)
        return open_page(tmp_path / "page.html")

    return write_and_open


def write_precision_runs(directory, codes, damaged_code, **options):
    """int8 is inside the KL limit everywhere, and int4 is over it in `damaged_code` only."""
    return [
        write_precision_run(directory, precision, make_sketched_records(kl_by_language, **options))
        for precision, kl_by_language in (
            ("fp32", dict.fromkeys(codes, 0)),
            ("int8", dict.fromkeys(codes, 0.005)),
            ("int4", dict.fromkeys(codes, 0.02) | {damaged_code: 0.2}),
        )
    ]


def read_heat_map(page, index=0):
    """Return the lines of text in each cell, by the name in the row's header."""
    script = "body => [...body.rows].map(row => [...row.cells].map(cell => cell.innerText))"
    rows = page.locator(".heat-map tbody").nth(index).evaluate(script)
    return {
        header.splitlines()[0]: [cell.splitlines() for cell in cells] for header, *cells in rows
    }


@pytest.mark.parametrize("language_count", [5, 136])
def test_first_screen_has_the_recommendation_and_the_worst_language(
    tmp_path, open_report, language_count
):
    codes = list(dict.fromkeys(["eng_latn", "hun_latn", *get_known_languages()]))[:language_count]
    page = open_report(write_precision_runs(tmp_path, codes, "hun_latn", item_count=20))
    assert page.inner_text("h1") == "acme/tiny-chat"
    assert str(datetime.date.today().year) in page.inner_text("header .label")
    assert f"{20 * language_count:,} questions in {language_count} lang" in page.inner_text(
        "#scope"
    )
    assert page.inner_text("#recommendation h2") == "Ship int8"
    assert f"only 1 of {language_count} languages: English" in page.inner_text("#chance")
    assert "4 bits in blocks of 32" in page.inner_text(".files")
    assert not re.search(r"\bnats\b|\bKL\b|log-prob", page.inner_text(".overview"))

    heat_map = read_heat_map(page)
    assert len(heat_map) == 1 + language_count  # varieties with one name have distinct labels
    assert list(heat_map)[:2] == ["All languages", "Hungarian"]
    assert heat_map["All languages"][2] == ["✕ worse", f"in 1 of {language_count}"]
    accuracy, int8, int4 = heat_map["Hungarian"]
    assert accuracy == ["50%", "could be guessing"]
    assert int8 == ["✓ equivalent", "0.1× limit"]
    assert int4[0] == "✕ worse" and float(int4[1].partition("×")[0]) == pytest.approx(4, abs=0.4)
    assert heat_map["English"][0] == ["100%", "beats guessing"]
    for viewport in (DESKTOP, PHONE):
        page.set_viewport_size(viewport)
        box = page.locator(".heat-map tbody tr").nth(1).bounding_box()
        assert box["y"] + box["height"] <= viewport["height"]
        assert box["x"] + box["width"] <= viewport["width"]
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]


def test_languages_with_equal_verdicts_are_ordered_by_their_largest_divergence(
    tmp_path, open_report
):
    codes = ["deu_latn", "eng_latn", "hun_latn"]
    runs = [
        write_precision_run(
            tmp_path, precision, make_sketched_records(dict(zip(codes, values, strict=True)))
        )
        for precision, values in (
            ("fp32", [0, 0, 0]),
            ("int8", [0.04, 0.001, 0.001]),
            ("int4", [0.2, 0.1, 0.22]),
        )
    ]
    assert list(read_heat_map(open_report(runs)))[1:] == ["Hungarian", "German", "English"]


def test_page_says_when_no_run_qualifies(tmp_path, open_report):
    runs = write_precision_runs(tmp_path, ["eng_latn", "hun_latn"], "hun_latn")
    page = open_report(runs, max_size="120MB")
    assert page.inner_text("#recommendation.negative h2") == "No file qualifies"


def test_languages_with_few_items_are_not_findings(tmp_path, open_report):
    codes = ["eng_latn", "hun_latn"]
    runs = write_precision_runs(tmp_path, codes, "hun_latn", item_count=4, collection="sample")
    page = open_report(runs[:2])
    assert list(read_heat_map(page)) == ["All languages"]
    assert "too few" in page.inner_text(".heat-map .caption")
    assert "too few" in page.inner_text("#chance")
    assert "not the benchmark" in page.inner_text("#scope")
    assert "points apart" not in page.inner_text("body")
    assert "Accuracy by language" not in page.locator("figcaption").all_inner_texts()
    assert list(read_heat_map(open_report(runs))) == ["All languages", "Hungarian"]


def test_single_run_has_accuracy_by_language(tmp_path, open_report):
    [run, *_] = write_precision_runs(tmp_path, ["eng_latn", "hun_latn"], "hun_latn")
    heat_map = read_heat_map(open_report(run))
    assert [(name, cell[0]) for name, [cell] in heat_map.items()] == [
        ("All languages", "75%"),
        ("Hungarian", "50%"),
        ("English", "100%"),
    ]


def test_bench_files_alone_have_no_recommendation(tmp_path, open_report):
    cpus = ["Server CPU", MARKUP]
    page = open_report(
        [
            write_bench(tmp_path / f"{index}.json", "fp32", cpu, {128: (50, 300)})
            for index, cpu in enumerate(cpus)
        ]
    )
    assert "1 file on 2 machines" in page.inner_text("#scope")
    assert page.locator("#recommendation").count() == 0
    assert all(cpu in page.inner_text("table") for cpu in cpus)


def test_format_v1_runs_are_mapped_by_drift(open_report):
    page = open_report([FORMAT_V1 / name for name in ("fp32", "int4", "prompted")])
    assert "× limit" in page.inner_text(".heat-map table")
    assert "Drift by language" in page.locator("figcaption").all_inner_texts()
    assert page.locator(".badge").all_inner_texts() == ["baseline", "✕ worse", "not compared"]


def test_prompted_runs_are_mapped_by_accuracy(tmp_path, open_report):
    runs = [
        write_precision_run(
            tmp_path, precision, [make_prompted_record(index, prediction) for index in range(20)]
        )
        for precision, prediction in (("fp32", 0), ("int4", 1))
    ]
    page = open_report(runs)
    assert read_heat_map(page)["English"][1] == ["✕ worse", "-100.0 points"]
    assert page.locator(".item .detail").all_inner_texts()[:2] == ["0", "1"]


def test_different_checkpoints_show_no_divergence(tmp_path, open_report):
    baseline = write_precision_run(tmp_path, "fp32", make_sketched_records({"eng_latn": 0}))
    records = make_sketched_records({"eng_latn": 1})
    other = write_precision_run(tmp_path, "int8", records, source=MARKUP, checkpoint="other")
    page = open_report([baseline, other])
    assert page.inner_text("h1") == f"acme/tiny-chat, {MARKUP}"
    assert read_heat_map(page)["English"][1][1] == "+0.0 points"
    columns = page.locator("#section-1 th").all_inner_texts()
    assert "bits/byte" in columns and not {"KL", "drift"}.intersection(columns)
    assert page.locator("#chance p").count() == 2


@pytest.mark.parametrize("has_questions", [False, True])
def test_unlabelled_text_has_its_own_heat_map(tmp_path, open_report, has_questions):
    questions = make_sketched_records({"eng_latn": 0}) if has_questions else []
    page = open_report(
        [
            write_precision_run(tmp_path, precision, questions + make_text_records(kl))
            for precision, kl in (("fp32", 0), ("int4", 0.2))
        ]
    )
    assert page.locator(".heat-map").count() == 1 + has_questions
    assert read_heat_map(page, -1)["manual"][0][0] == "✕ worse"
    assert page.locator(".badge").all_inner_texts() == ["baseline", "✕ worse"]
    assert page.locator("#chance").count() == has_questions
    page.fill("#search", "passage 00003")
    assert page.inner_text(".item .passage") == "<b>passage 00003</b>"
    assert page.inner_text(".item .detail") == "2.020 bits per byte"  # 28 / 20 / ln 2


def test_item_card_shows_the_scores_that_decided_the_choice(tmp_path, open_report):
    def create_scored_record(index, solutions, logprobs):
        fields = {"solutions": solutions, "logprobs": logprobs}
        return msgspec.structs.replace(make_scored_record(index, 1), **fields)

    records = [
        create_scored_record(0, ("a" * 40, "b" * 10), (-40.0, -20.0)),
        create_scored_record(1, ("a", "b"), (-1.00001, -1.00002)),
    ]
    page = open_report(write_run(tmp_path / "run", records)["folder"])
    assert page.locator(".outcomes").all_inner_texts() == [
        "run: A, right\nlog-prob per byte: -1.000 / -2.000",
        "run: A, right\nlog-prob per byte: -1.00001 / -1.00002",
    ]
    page.fill("#search", "english")
    assert page.inner_text("#count") == "2 of 2 items"


def test_report_does_not_overwrite_other_files(tmp_path):
    run_directory = write_run(tmp_path / "run", [make_scored_record(0, 1)])["folder"]
    with pytest.raises(GpiqaError, match="is not a gpiqa report"):
        gpiqa_ort.write_report(run_directory, tmp_path / "run/items.jsonl")
    assert len(read_records(run_directory)) == 1


def test_requirement_without_runs_is_refused(tmp_path):
    with pytest.raises(GpiqaError, match="apply to runs"):
        gpiqa_ort.write_report(FORMAT_V1 / "bench.json", tmp_path / "page.html", max_size="1MB")


def test_size_curve_has_the_limit_and_the_recommendation(tmp_path, open_page):
    kls = {538: 0, 135: 0.012, 112: 0.024, 106: 0.036, 99: 0.055, 92: 0.08}
    runs = [tmp_path / f"tiny-chat-{size}MB" for size in kls]
    for run, (size, kl) in zip(runs, kls.items(), strict=True):
        records = make_sketched_records({"eng_latn": 1.2 * kl, "deu_latn": 0.8 * kl})
        precision = "int4" if kl else "fp32"
        write_run(run, records, precision=precision, weights=run.name, size_bytes=size * 10**6)
    gpiqa_ort.write_report(runs, tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    image = page.locator("figure img").first
    assert image.get_attribute("alt") == "tiny-chat-106MB is recommended"
    box = page.locator(".heat-map thead th").last.bounding_box()
    assert box["x"] + box["width"] <= DESKTOP["width"]
    svg = base64.b64decode(image.get_attribute("src").partition(",")[2]).decode()
    labels = re.findall(r">([^<>]+)</text>", svg)
    assert {"92MB", "135MB", "limit, 0.05", "recommended", "worst language"} <= set(labels)
    assert re.findall(r"700[^<>]*>([^<>]+)</text>", svg) == ["106MB"]  # in bold
