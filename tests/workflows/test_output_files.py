"""Every command replaces only what gpiqa wrote, and writes to a device or a pipe."""

import io
import json
import os
import shutil
import stat
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from tests.support.directories import build_mount_command, list_names
from tests.support.environment import GPIQA, ROOT, TWO_CHOICES, read_records, run_command

FORMAT_V1 = ROOT / "tests/data/format_v1"
SHARDS = [FORMAT_V1 / "shard1", FORMAT_V1 / "shard2"]
LATIN_1_NAME = os.fsdecode(b"caf\xe9")


def write_bench(out):
    gpiqa_ort.bench(
        FORMAT_V1 / "bundle.zip", out, bundled="tiny-fp32", prompt_lengths=[4], repeats=1, limit=1
    )


WRITERS = {
    "convert": lambda out: gpiqa_ort.convert(FORMAT_V1 / "fp32", out),
    "report": lambda out: gpiqa_ort.write_report(FORMAT_V1 / "fp32", out),
    "bundle": lambda out: gpiqa_ort.bundle(FORMAT_V1 / "bundle.zip", None, out),
    "bench": write_bench,
}


def make_zip(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "mine")
    return buffer.getvalue()


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "content"),
    [
        ("bundle", b"Read INSTALL.txt first."),
        ("bundle", make_zip("INSTALL.txt", "main.c")),
        ("convert", b'Notes: "gpiqa_signature" identifies a run.'),
        ("convert", b'{\n "notes": "mine",\n "gpiqa_signature": "a"\n}'),
        ("convert", b'{\n "gpiqa_signature": "a"\n}\nMy notes on it.'),
        ("bench", b'{\n "todo": "gpiqa bench",\n "done": false\n}'),
        ("report", b'Each page has <meta name="generator" content="gpiqa 0.1.0">.'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_user_file_that_mentions_a_marker_is_not_replaced(tmp_path, command, content):
    (path := tmp_path / "mine").write_bytes(content)
    with pytest.raises(GpiqaError, match="mine exists and is not a"):
        WRITERS[command](path)
    assert read_tree(tmp_path) == {path: content}


@pytest.mark.parametrize("command", WRITERS)
def test_own_output_is_replaced_through_a_symlink_and_keeps_its_mode(tmp_path, command):
    target, link = tmp_path / "target", tmp_path / "link"
    if sample := {"bundle": "bundle.zip", "bench": "bench.json"}.get(command):
        shutil.copy(FORMAT_V1 / sample, target)
    else:
        WRITERS[command](target)
    target.chmod(0o600)
    link.symlink_to("target")
    inode = target.stat().st_ino
    WRITERS[command](link)
    assert link.is_symlink() and target.stat().st_ino != inode
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert list_names(tmp_path) == ["link", "target"]


@pytest.mark.parametrize("command", ["convert", "report", "bundle"])
def test_pipe_receives_the_same_bytes_as_a_file(tmp_path, command):
    WRITERS[command](tmp_path / "file/out")
    os.mkfifo(pipe := tmp_path / "out")
    # While a writer is open, the reader waits. Closing it also ends a command that reads the pipe.
    with ThreadPoolExecutor() as pool, pipe.open("r+b", buffering=0) as writer:
        reader = pipe.open("rb")
        received = pool.submit(reader.read)
        try:
            pool.submit(WRITERS[command], pipe).result(timeout=60)
        finally:
            writer.close()
    reader.close()
    assert pipe.is_fifo() and received.result() == (tmp_path / "file/out").read_bytes()


@pytest.mark.parametrize("command", WRITERS)
def test_device_node_is_not_replaced(tmp_path, command):
    try:
        os.mknod(device := tmp_path / "null", stat.S_IFCHR | 0o666, Path(os.devnull).stat().st_rdev)
        device.write_bytes(b"")
    except PermissionError:
        pytest.skip("needs permission to create and open a device node")
    WRITERS[command](device)
    assert device.is_char_device() and list_names(tmp_path) == ["null"]


def test_link_to_redirected_stdout_is_appended_to(tmp_path):
    (link := tmp_path / "stdout").symlink_to("/dev/fd/1")
    (log := tmp_path / "log").write_bytes(b"earlier\n")
    with log.open("ab") as stdout:
        command = [*GPIQA, "convert", FORMAT_V1 / "fp32", "--out", link]
        subprocess.run(command, stdout=stdout, check=True)
    assert link.is_symlink() and log.read_bytes().startswith(b'earlier\n{\n "gpiqa_signature"')


@pytest.mark.parametrize("is_edited_table", [False, True])
def test_report_does_not_replace_a_user_table(tmp_path, is_edited_table):
    def write_report():
        gpiqa_ort.write_report(FORMAT_V1 / "fp32", tmp_path / "report.html", tables=tmp_path)

    if is_edited_table:
        write_report()
    with (tmp_path / "summary.md").open("a", encoding="utf-8") as file:
        file.write("My conclusions.\n")
    before = read_tree(tmp_path)
    with pytest.raises(GpiqaError, match=r"summary\.md exists and is not a"):
        write_report()
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("has_record", [True, False], ids=["record", "format_v1"])
def test_report_replaces_its_tables_and_removes_stale_ones(tmp_path, has_record):
    page, tables = tmp_path / "report.html", tmp_path / "tables"
    gpiqa_ort.write_report([FORMAT_V1 / "fp32", FORMAT_V1 / "int4"], page, tables=tables)
    for path in [page] if has_record else tables.glob(".*"):
        path.unlink()
    shutil.copy(tables / "change-overall.csv", tables / "my-copy.csv")
    gpiqa_ort.write_report(FORMAT_V1 / "int4", page, tables=tables)
    assert "fp32" not in (tables / "summary.md").read_text("utf-8")
    assert not list(tables.glob("change*")) and (tables / "my-copy.csv").exists()


def test_working_directory_is_filled_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gpiqa_ort.merge(SHARDS, ".")
    assert list_names(Path()) == ["items.jsonl", "results.json", "run.json"]


def test_export_fills_a_mount_point_that_is_the_working_directory(model_factory, tmp_path):
    (volume := tmp_path / "volume/lost+found").mkdir(parents=True)
    (mount_point := tmp_path / "mount").mkdir()
    script = 'mount --bind "$1" "$2" && cd "$2" && shift 2 && exec "$@"'
    command = [*GPIQA, "export", model_factory.get_checkpoint("llama"), "--out", ".", "--json"]
    process = run_command([*build_mount_command(script), volume.parent, mount_point, *command])
    weight_files = list(volume.parent.glob("model.onnx*"))
    assert json.loads(process.stdout)["size_bytes"] == sum(map(os.path.getsize, weight_files)) > 0
    assert not list(volume.parent.glob(".*"))


def test_run_does_not_delete_a_user_file_named_like_a_temporary_file(llama, tmp_path):
    (path := tmp_path / ".notes.draft").write_bytes(b"mine")
    with pytest.raises(GpiqaError, match="is not a run directory"):
        gpiqa_ort.evaluate(llama, TWO_CHOICES, tmp_path)
    assert path.read_bytes() == b"mine"


def test_latin_1_output_and_run_names_work(llama, tmp_path):
    run = gpiqa_ort.evaluate(llama, TWO_CHOICES, tmp_path / LATIN_1_NAME)
    report = gpiqa_ort.write_report(run["folder"], tmp_path / f"{LATIN_1_NAME}.html")
    assert report["summary"]["rows"][0][0] == r"caf\xe9" and Path(report["page"]).is_file()
    gpiqa_ort.bundle(llama, TWO_CHOICES, bundle := tmp_path / f"{LATIN_1_NAME}.zip")
    assert read_records(gpiqa_ort.evaluate(bundle, None, tmp_path / "bundled")) == read_records(run)


def test_latin_1_cache_and_export_directories_are_named(
    model_factory, llama, evaluate_model, tmp_path, monkeypatch
):
    with pytest.raises(GpiqaError, match=r"caf\\xe9 is not valid UTF-8.*--out"):
        gpiqa_ort.sweep(model_factory.get_checkpoint("llama"), TWO_CHOICES, tmp_path / LATIN_1_NAME)
    monkeypatch.setenv("GPIQA_CACHE", str(tmp_path / LATIN_1_NAME))
    with pytest.raises(GpiqaError, match=r"caf\\xe9 is not valid UTF-8.*GPIQA_CACHE"):
        evaluate_model(llama)


def test_page_and_table_cannot_share_a_path(tmp_path):
    with pytest.raises(GpiqaError, match="also the path of a table"):
        gpiqa_ort.write_report(FORMAT_V1 / "fp32", tmp_path / "summary.md", tables=tmp_path)
    assert not list(tmp_path.iterdir())
