"""Writing, opening and verifying bundle archives."""

import contextlib
import json
import shutil
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpiqa_ort
from gpiqa_ort import GpiqaError
from gpiqa_ort.bundles.archive import MANIFEST_FILE, open_bundle
from tests.support.environment import (
    TWO_CHOICES,
    get_error_message,
    read_records,
    run_gpiqa,
)


@pytest.fixture
def bundle(llama, tmp_path):
    gpiqa_ort.bundle(llama, TWO_CHOICES, tmp_path / "one.zip")
    return tmp_path / "one.zip"


def rewrite_bundle(bundle, modify):
    with zipfile.ZipFile(bundle) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(files[MANIFEST_FILE])
    modify(files, manifest)
    with zipfile.ZipFile(bundle, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (files | {MANIFEST_FILE: json.dumps(manifest)}).items():
            archive.writestr(name, content)
    return bundle


def test_moved_or_extracted_bundle_runs_without_data_option(
    llama, bundle, evaluate_model, tmp_path
):
    expected, moved_path = evaluate_model(llama), bundle.rename(tmp_path / "moved")
    shutil.unpack_archive(moved_path, tmp_path / "unzipped", "zip")
    assert {"INSTALL.txt", "LICENSES.txt"} <= {
        file.name for file in (tmp_path / "unzipped").iterdir()
    }
    for source in (moved_path, tmp_path / "unzipped"):
        result = evaluate_model(source, None)
        assert (
            read_records(result) == read_records(expected)
            and result["signature"] == expected["signature"]
        )
    assert evaluate_model(moved_path, None, languages="eng_latn", limit=2)["counts"]["items"] == 2
    assert evaluate_model(moved_path, "sample")["label"] == "sample"


def test_bundled_model_is_selected_by_name_or_precision(
    model_factory, llama, evaluate_model, tmp_path
):
    models, path = [llama, model_factory.get_export("llama", "int4")], tmp_path / "two.zip"
    run_gpiqa("bundle", *models, "--data", "sample", "--out", path)
    with pytest.raises(GpiqaError, match=r"several models fit.*--bundled"):
        evaluate_model(path, None)
    assert evaluate_model(path, None, precision="int4")["model"]["precision"] == "int4"
    assert evaluate_model(path, None, bundled=llama.name)["model"]["precision"] == "fp32"


def test_corrupt_member_is_reported_after_cached_run(llama, bundle, evaluate_model):
    evaluate_model(bundle, None)
    content = bytearray(bundle.read_bytes())
    content[content.index((llama / "model.onnx.data").read_bytes()[-64:])] ^= 1
    bundle.write_bytes(content)
    assert "model.onnx.data in" in get_error_message("run", bundle)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (
            lambda files, manifest: files.update({"items.jsonl": b" " + files["items.jsonl"]}),
            "items.jsonl .* checksum",
        ),
        (lambda files, manifest: files.pop("INSTALL.txt"), "INSTALL.txt in .* corrupt"),
        (lambda files, manifest: manifest.update(format_version=2), "format version 2"),
        (
            lambda files, manifest: manifest["files"].update(
                {"../out": manifest["files"]["items.jsonl"]}
            ),
            "outside",
        ),
        (lambda files, manifest: manifest["models"][0].update(graph="/etc/model.onnx"), "lacks"),
        (
            lambda files, manifest: manifest["files"]["items.jsonl"].update(size=10**12),
            "limit of 200 GB",
        ),
    ],
)
def test_manifest_mismatch_raises(bundle, evaluate_model, modify, message):
    with pytest.raises(GpiqaError, match=message):
        evaluate_model(rewrite_bundle(bundle, modify), None)


def test_random_corruption_preserves_content_or_raises(bundle):
    original_bytes, expected = bundle.read_bytes(), open_bundle(bundle)
    offsets = (
        st.integers(0, 200)
        | st.integers(len(original_bytes) - 3500, len(original_bytes))
        | st.integers(0, len(original_bytes))
    )

    @given(offsets, st.integers(0, 4), st.binary(max_size=4))
    def open_corrupt_bundle(offset, length, inserted_bytes):
        bundle.write_bytes(
            original_bytes[:offset] + inserted_bytes + original_bytes[offset + length :]
        )
        with contextlib.suppress(GpiqaError):
            actual = open_bundle(bundle)
            assert actual.items == expected.items
            assert actual.models[0].weights_digest == expected.models[0].weights_digest

    open_corrupt_bundle()


def test_existing_non_bundle_file_is_not_overwritten(llama, tmp_path):
    (path := tmp_path / "user.zip").write_bytes(b"user data")
    with pytest.raises(GpiqaError, match="is not a bundle"):
        gpiqa_ort.bundle(llama, "sample", path)
