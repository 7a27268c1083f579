"""Pretrained models, compared with lm-eval's log-probs and transformers' completions.

`make test-reference` checks every item; by default, only the first few of each language.
"""

import json
import os

import pytest

import gpiqa_ort
from gpiqa_ort.evaluation.completion import normalize_scores, select_best_choice
from gpiqa_ort.model.sources import open_repository
from tests.support.environment import SHARED, needs_shared, read_records
from tests.support.harness import run_lm_eval
from tests.support.oracle import assert_same_replies, run_transformers_5

pytestmark = [needs_shared, pytest.mark.xdist_group("real models")]
CHECK_ALL_ITEMS = bool(os.environ.get("GPIQA_EVERY_REFERENCE"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGLISH_PATH = SHARED / "data/global_piqa/nonparallel_eng_latn.tsv"
EXPECTED_ACCURACIES = {"eng_latn": 67, "deu_latn": 52, "fra_latn_fran": 41}


def download_smollm2():
    return open_repository(SMOLLM2).open_checkpoint().directory


@pytest.fixture(scope="module")
def get_export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("real")

    def get_or_export(name):
        if (directory / name).exists():
            return directory / name
        source = name
        if name == SMOLLM2:  # re-save in the format of recent fine-tunes
            source = directory / "saved-by-transformers-5"
            job = {"directory": source, "sequences": [], "source": download_smollm2()}
            run_transformers_5([job], directory)
            assert "rope_theta" not in json.loads((source / "config.json").read_bytes())
        gpiqa_ort.export(source, directory / name)
        return directory / name

    return get_or_export


@pytest.mark.parametrize("engine", ["packed", "plain"])
@pytest.mark.parametrize("name", [SMOLLM2, "distilbert/distilgpt2"])
def test_choice_logprobs_match_lm_eval(get_export, evaluate_model, name, engine):
    reference_paths = sorted((SHARED / "reference" / name.split("/")[1]).glob("*.json"))
    assert len(reference_paths) >= 4
    for reference in reference_paths:
        [data] = SHARED.glob(f"data/*/{reference.stem}.tsv")
        limit = (
            None
            if CHECK_ALL_ITEMS or data.parent.name == "edge"
            else 2
            if "sin" in data.name
            else 4
        )
        result = evaluate_model(
            get_export(name), data, limit=limit, engine=engine.replace("packed", "auto")
        )
        assert result["engine"] == engine
        for record, expected in zip(
            read_records(result), json.loads(reference.read_bytes()), strict=not limit
        ):
            for actual_logprob, expected_logprob, token_count in zip(
                record["logprobs"], expected, record["scored_tokens"], strict=True
            ):
                tolerance = 0.002 + 0.00002 * token_count
                assert abs(actual_logprob - expected_logprob) <= tolerance, (
                    data.name,
                    record["index"],
                )
            assert record["prediction"] == select_best_choice(
                normalize_scores(record["solutions"], expected, "acc_bytes")
            )


def test_accuracies_match_reference_and_harness_adapter(get_export, evaluate_model, tmp_path):
    languages = list(EXPECTED_ACCURACIES)[: 3 if CHECK_ALL_ITEMS else 1]
    files = [ENGLISH_PATH.with_name(f"nonparallel_{language}.tsv") for language in languages]
    language_results, harness_results = (
        evaluate_model(get_export(SMOLLM2), files)["languages"],
        run_lm_eval(get_export(SMOLLM2), files, tmp_path),
    )
    for language in languages:
        assert language_results[language]["accuracy"] == EXPECTED_ACCURACIES[language]
        for metric, accuracy in language_results[language]["metrics"].items():
            assert 100 * harness_results[f"global_piqa_nonparallel_cloze_{language}"][
                f"{metric},none"
            ] == pytest.approx(accuracy)


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_greedy_completions_match_transformers(get_export, evaluate_model, engine):
    checkpoint = download_smollm2()
    assert_same_replies(
        evaluate_model,
        get_export(SMOLLM2),
        checkpoint,
        ENGLISH_PATH,
        200 if CHECK_ALL_ITEMS else 30,
        engine=engine,
    )
