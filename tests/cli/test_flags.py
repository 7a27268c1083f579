"""Flags are derived from the option groups and parsed into the workflows' keywords."""

import shlex
import sys
from pathlib import Path
from unittest import mock

import click
import pytest
from click.testing import CliRunner

import gpiqa_ort
from gpiqa_ort.cli import commands
from gpiqa_ort.options.data import DataKwargs
from gpiqa_ort.options.definition import get_option_fields
from gpiqa_ort.options.model import ModelKwargs
from gpiqa_ort.options.runtime import RuntimeKwargs
from gpiqa_ort.options.scoring import ScoringKwargs
from tests.support.environment import run_command


@pytest.mark.parametrize("command", ["run", "sweep"])
@pytest.mark.parametrize("group", [ModelKwargs, DataKwargs, ScoringKwargs, RuntimeKwargs])
def test_command_has_a_flag_for_every_option(command, group):
    parameters = commands.app.commands[command].params
    assert get_option_fields(group).keys() <= {parameter.name for parameter in parameters}


@pytest.mark.parametrize(
    ("command_line", "workflow", "expected"),
    [
        ("run model", "evaluate", {}),
        (
            "run model --no-add-bos --ignore-eos --memory 100 --temperature 0 --column prompt=a=b",
            "evaluate",
            {
                "add_bos": False,
                "ignore_eos": True,
                "memory": "100",
                "temperature": 0.0,
                "columns": {"prompt": "a=b"},
            },
        ),
        (
            "sweep model --precisions fp32,int4 --provider-option id=1 --template-var a=False",
            "sweep",
            {
                "precisions": ["fp32", "int4"],
                "provider_options": {"id": "1"},
                "template_variables": {"a": False},
            },
        ),
        ("bench model --threads 1,2 --threads 4", "bench", {"data": None, "threads": [1, 2, 4]}),
    ],
)
def test_only_given_flags_reach_the_workflow(monkeypatch, command_line, workflow, expected):
    calls = []

    def record_call(*_, **options):
        calls.append(options)
        return {"comparison": None}

    monkeypatch.setitem(vars(gpiqa_ort), workflow, record_call)
    commands.app([*shlex.split(command_line), "--json"], standalone_mode=False)
    assert calls == [expected]


def test_help_imports_no_numerical_library():
    process = run_command([sys.executable, "-X", "importtime", "-m", "gpiqa_ort", "run", "--help"])
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "gpiqa_ort.options.commands" in modules
    assert not modules & {"numpy", "onnxruntime", "msgspec"}


@pytest.mark.parametrize(
    "command_line",
    ["run", "run m --thread 2", "run m --threads x", "run m --out", "export m", "compare", "rn"],
)
def test_malformed_command_line_raises_a_usage_error(command_line):
    with pytest.raises(click.UsageError):
        commands.app(shlex.split(command_line), standalone_mode=False)


def test_arguments_and_repeated_flags_keep_their_types(monkeypatch):
    monkeypatch.setitem(vars(gpiqa_ort), "bundle", bundle := mock.Mock(return_value={}))
    command_line = "bundle a --data=x --out o.zip --data y --json -- --b"
    commands.app(shlex.split(command_line), standalone_mode=False)
    bundle.assert_called_once_with(["a", "--b"], ["x", "y"], Path("o.zip"))


@pytest.mark.parametrize("name", sorted(commands.app.commands.keys() - {"lm-eval"}))
def test_help_lists_every_flag(name):
    words = CliRunner().invoke(commands.app, [name, "--help"]).stdout.split()
    options = (item for item in commands.app.commands[name].params if type(item) is click.Option)
    assert {"--help", *(flag for option in options for flag in option.opts)} <= set(words)
