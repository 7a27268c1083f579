"""Loading the benchmark and models from a mock Hub, and from the Hub cache."""

import json
import time

import onnx
import pytest

from tests.support.environment import (
    GPIQA,
    TWO_CHOICES,
    get_error_message,
    read_records,
    run_command,
    run_gpiqa,
    wrap_without_network,
)
from tests.support.hub import serve_mock_hub


@pytest.fixture
def hub():
    with serve_mock_hub() as server:
        yield server


@pytest.fixture
def hub_environment(hub, tmp_path):
    return hub.get_environment(tmp_path / "hf")


@pytest.fixture
def variant_directories(model_factory, llama):
    return {"model": llama, "model_q4": model_factory.get_export("llama", "int4")}


def read_metadata_files(directory):
    return {name: content for name, content in read_files(directory).items() if "onnx" not in name}


def run_json(tmp_path, hub_environment, *arguments):
    return json.loads(
        run_gpiqa("run", *arguments, "--json", env=hub_environment, cwd=tmp_path).stdout
    )


def read_files(directory, prefix=""):
    return {prefix + file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize(
    ("split", "version", "directory", "language_count"),
    [
        ("nonparallel", "v1", "data", 136),
        ("nonparallel", "v0.1", "data_v0p1", 116),
        ("parallel", "v1", "data", 131),
    ],
)
def test_each_release_loads_all_languages_from_one_directory(
    hub, hub_environment, llama, tmp_path, split, version, directory, language_count
):
    hub.add_benchmark(split)
    result = run_json(
        tmp_path, hub_environment, llama, "--split", split, "--benchmark-version", version
    )
    assert (result["label"], result["split"], result["benchmark_version"]) == (
        "Global PIQA",
        split,
        version,
    )
    assert (result["varieties"], result["counts"]["items"]) == (language_count, 2 * language_count)
    assert result["chance"] == (50 if split == "nonparallel" else 25)
    assert "Oceania" not in result["regions"] and len(result["regions"]) >= 10
    assert {name.split("/")[0] for name in hub.downloads} == {directory}


def test_language_filter_downloads_only_selected_files_and_is_labelled_subset(
    hub, hub_environment, llama, tmp_path
):
    hub.add_benchmark("nonparallel")
    assert (
        run_json(tmp_path, hub_environment, llama, "--languages", "eng_latn,deu_latn")["label"]
        == "subset"
    )
    assert len(hub.downloads) == 2


def test_missing_or_incomplete_dataset_raises_without_fallback(hub, hub_environment, llama):
    assert "has no dataset mrlbenchmarks/global-piqa-nonparallel" in get_error_message(
        "run", llama, env=hub_environment
    )
    del hub.add_benchmark("nonparallel")["data/nonparallel_eng_latn.tsv"]
    assert "135 files" in get_error_message("run", llama, env=hub_environment)


def test_fetched_directory_is_official_unless_modified(hub, hub_environment, llama, tmp_path):
    hub.add_benchmark("nonparallel")
    run_gpiqa("fetch", "--out", tmp_path / "data", env=hub_environment)
    assert run_json(tmp_path, {}, llama, "--data", "data")["label"] == "Global PIQA"
    with (tmp_path / "data/nonparallel_eng_latn.tsv").open("ab") as file:
        file.write(b"p\tx\ty\t0\teng_latn\tz\n")
    assert "eng_latn.tsv is missing or has changed" in get_error_message(
        "run", llama, "--data", tmp_path / "data"
    )


def test_only_selected_onnx_file_is_downloaded(
    hub, hub_environment, variant_directories, llama, tmp_path
):
    files = read_metadata_files(llama)
    for variant, directory in variant_directories.items():
        model, path = onnx.load(directory / "model.onnx"), tmp_path / variant / f"{variant}.onnx"
        path.parent.mkdir()
        onnx.save(model, path, save_as_external_data=True, location=f"{variant}.onnx_data")
        files |= read_files(path.parent, "onnx/")
    hub.add_model("some/one", files)

    assert "onnx/model.onnx, onnx/model_q4.onnx" in get_error_message(
        "run", "some/one", "--onnx-file", "q8", env=hub_environment
    )
    result = run_json(
        tmp_path, hub_environment, "some/one", "--onnx-file", "q4", "--data", TWO_CHOICES
    )
    assert (result["model"]["precision"], result["engine"]) == ("int4", "packed")
    assert sorted(name for name in hub.downloads if "onnx" in name) == [
        "onnx/model_q4.onnx",
        "onnx/model_q4.onnx_data",
    ]


def test_checkpoint_is_exported_once_and_then_loads_offline(
    hub, hub_environment, model_factory, tmp_path
):
    hub.add_benchmark("nonparallel")
    hub.add_model(
        "some/one",
        read_files(model_factory.get_checkpoint("llama")) | {"modeling.py": b"raise SystemExit"},
    )
    arguments = ["run", "some/one", "--languages", "eng_latn", "--json", "--out"]
    online_process = run_gpiqa(*arguments, tmp_path / "first", env=hub_environment)
    assert (
        "exporting some/one at fp32" in online_process.stderr and "modeling.py" not in hub.downloads
    )
    model = json.loads(online_process.stdout)["model"]
    assert (model["source"], model["commit"][:6]) == ("some/one", "c0ffee")

    offline_process = run_command(
        wrap_without_network([*GPIQA, *arguments, tmp_path / "second"]), env=hub_environment
    )
    assert "exporting" not in offline_process.stderr
    assert read_records(tmp_path / "second") == read_records(tmp_path / "first")


def test_offline_cache_miss_fails_fast_with_remedy(hub_environment, llama):
    for model, remedy in (("some/one", "gpiqa bundle"), (llama, "gpiqa fetch")):
        start_time = time.monotonic()
        assert (
            remedy
            in run_command(
                wrap_without_network([*GPIQA, "run", model]), status=1, env=hub_environment
            ).stderr
        )
        assert time.monotonic() - start_time < 60  # retries with backoff would exceed this


def test_mistyped_path_is_not_treated_as_hub_id(hub_environment, tmp_path):
    (tmp_path / "models").mkdir()
    assert "models/smol does not exist" in get_error_message(
        "run", "models/smol", env=hub_environment, cwd=tmp_path
    )


def test_failed_download_and_its_partial_cache_both_raise(hub, hub_environment, llama, tmp_path):
    hub.add_model("some/one", read_files(llama))
    arguments = ["run", "some/one", "--data", TWO_CHOICES]
    for unavailable in ("generation_config.json", ""):
        hub.unavailable = {unavailable}
        assert "download generation_config.json" in get_error_message(
            *arguments, env=hub_environment, cwd=tmp_path
        )


def test_unavailable_listing_never_substitutes_a_cached_variant(
    hub, hub_environment, variant_directories, llama, tmp_path
):
    files = read_metadata_files(llama)
    for name, directory in variant_directories.items():
        files[f"onnx/{name}.onnx"] = onnx.load(directory / "model.onnx").SerializeToString()
    hub.add_model("some/one", files)
    arguments = ["some/one", "--data", TWO_CHOICES]
    online_result = run_json(tmp_path, hub_environment, *arguments, "--onnx-file", "q4")

    hub.unavailable = {""}
    assert "download onnx/model.onnx" in get_error_message(
        "run", *arguments, env=hub_environment, cwd=tmp_path
    )
    assert (
        run_json(tmp_path, hub_environment, *arguments, "--onnx-file", "q4")["signature"]
        == online_result["signature"]
    )
    next(tmp_path.rglob("gpiqa_listing.json")).unlink()
    assert "could not list some/one" in get_error_message(
        "run", *arguments, env=hub_environment, cwd=tmp_path
    )


def test_external_data_with_any_file_name_is_downloaded(hub, hub_environment, llama_copy, tmp_path):
    model = onnx.load(llama_copy / "model.onnx")
    (llama_copy / "model.onnx.data").unlink()
    onnx.save(model, llama_copy / "model.onnx", save_as_external_data=True, location="weights.pb")
    hub.add_model("some/one", read_files(llama_copy) | {"other.pb": b"unused"})
    assert (
        run_json(tmp_path, hub_environment, "some/one", "--data", TWO_CHOICES)["counts"]["items"]
        == 20
    )
    assert "weights.pb" in hub.downloads and "other.pb" not in hub.downloads
