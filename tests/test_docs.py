"""The manual's examples run, with tiny models and a mock Hub in place of real ones."""

import inspect
import re
import shlex
import sys

import pytest

import gpiqa_ort
from gpiqa_ort.cli.commands import app
from tests.support.environment import ROOT, run_command, run_gpiqa
from tests.support.hub import serve_mock_hub

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These examples need a package index, a GPU, a cluster, lm-eval's data sets or an overlay.
EXTERNAL_DEPENDENCY = re.compile(r"--wheels|--provider|--ray|lm.eval|import onnxruntime_genai")
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_examples(page, language):
    pattern = rf"^```{language}\n(.*?)^```"
    blocks = re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if not EXTERNAL_DEPENDENCY.search(block)]


def read_commands(page):
    lines = (line for block in read_examples(page, "sh") for line in block.splitlines())
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("gpiqa ")]
    # Exports are slow, so only the README's examples of them run.
    return [command for command in commands if page.name == "README.md" or HUB_MODEL not in command]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if read_commands(page) or read_examples(page, "python")],
    ids=lambda page: page.name,
)
def test_examples_run(model_factory, tmp_path, page):
    for precision in ("fp32", "int4"):
        (tmp_path / f"smol-{precision}").symlink_to(model_factory.get_export("llama", precision))
    checkpoint = model_factory.get_checkpoint("llama")
    with serve_mock_hub() as hub:
        hub.add_benchmark("nonparallel")
        hub.add_model(HUB_MODEL, {path.name: path.read_bytes() for path in checkpoint.iterdir()})
        options = {"cwd": tmp_path, "env": hub.get_environment(tmp_path / "hf")}
        for command in read_commands(page):
            assert run_gpiqa(*command, **options).stdout
        for script in read_examples(page, "python"):
            assert run_command([sys.executable, "-c", script], **options).stdout


def test_every_command_option_and_function_is_documented():
    commands_page, python_page = (
        (ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("commands", "python")
    )
    for name, command in app.commands.items():
        flags = [flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"]
        terms = [f"gpiqa {name}", *flags]
        assert [term for term in terms if not re.search(rf"{term}(?![\w-])", commands_page)] == []
    functions = [name for name in gpiqa_ort.__all__ if inspect.isfunction(getattr(gpiqa_ort, name))]
    assert [name for name in functions if f"`{name}(" not in python_page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
