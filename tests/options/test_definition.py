"""Option groups give functions their keywords, defaults and signatures."""

import dataclasses
import inspect
import pydoc
from typing import Annotated, TypedDict, Unpack

import pytest

import gpiqa_ort
from gpiqa_ort.analysis.thresholds import Thresholds
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.evaluation.settings import Generation, create_scoring
from gpiqa_ort.options.definition import Option, expand_options, get_option_fields, select_options
from gpiqa_ort.options.scoring import GenerationKwargs
from gpiqa_ort.options.verdict import ThresholdKwargs


class RetryKwargs(TypedDict, total=False):
    retry_count: Annotated[int, Option("Retries.", 3)]


class RequestKwargs(RetryKwargs, total=False):
    timeout: Annotated[float | None, Option("In seconds.")]


@expand_options
def get_options(name: str, **options: Unpack[RequestKwargs]):
    return options


def test_defaults_are_filled_in():
    assert get_options("a", timeout=2) == {"retry_count": 3, "timeout": 2}


def test_signature_and_help_list_every_option():
    expected = "(name: str, *, retry_count: int = 3, timeout: float | None = None)"
    assert str(inspect.signature(get_options)) == expected
    assert "provider: str = 'cpu'" in pydoc.render_doc(gpiqa_ort.sweep)


def test_unknown_keyword_raises():
    with pytest.raises(TypeError, match="no argument 'retries'; it takes name, retry_count, time"):
        get_options("a", retries=1)
    with pytest.raises(gpiqa_ort.GpiqaError, match="RuntimeOptions has no argument 'thread'"):
        RuntimeOptions(thread=1)


def test_select_options_omits_other_groups():
    assert select_options(RetryKwargs, {"timeout": 2}) == {"retry_count": 3}


def test_replacing_threads_keeps_the_other_runtime_options():
    options = dataclasses.replace(RuntimeOptions(engine="plain", memory="2GB"), threads=3)
    assert options == RuntimeOptions(engine="plain", memory="2GB", threads=3)


def test_stored_records_match_their_option_groups():
    assert vars(Generation()).keys() == get_option_fields(GenerationKwargs).keys()
    assert vars(Thresholds()) == select_options(ThresholdKwargs, {})


def test_zero_counts_as_a_given_generation_option():
    assert create_scoring("prompted", None, {"temperature": 0}).generation.temperature == 0
    with pytest.raises(gpiqa_ort.GpiqaError, match="--seed is for the prompted format"):
        create_scoring("completion", None, {"ignore_eos": False, "seed": 0})
