"""The option groups that each command takes, and the options of only one command."""

from collections.abc import Sequence
from typing import Annotated

from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.options.bench import DEFAULT_BENCH_LIMIT, BenchPlanKwargs, SweepBenchKwargs
from gpiqa_ort.options.data import DATA_PANEL, DataKwargs, DataSourceKwargs
from gpiqa_ort.options.definition import Option
from gpiqa_ort.options.model import (
    ExportKwargs,
    ModelFileKwargs,
    ModelKwargs,
    TargetSizeKwargs,
    TargetSizeListKwargs,
)
from gpiqa_ort.options.parsers import parse_int_list, parse_list
from gpiqa_ort.options.runtime import DistributedKwargs, ProviderKwargs, RuntimeKwargs
from gpiqa_ort.options.scoring import ScoringKwargs
from gpiqa_ort.options.verdict import DecisionKwargs

DEFAULT_PRECISIONS = ("fp32", "int8", "int4")


class EvaluateKwargs(
    ModelKwargs, DataKwargs, ScoringKwargs, RuntimeKwargs, DistributedKwargs, total=False
):
    pass


class SingleExportKwargs(TargetSizeKwargs, ExportKwargs, total=False):
    pass


class SweepKwargs(
    ModelKwargs,
    TargetSizeListKwargs,
    ExportKwargs,
    DataKwargs,
    ScoringKwargs,
    RuntimeKwargs,
    SweepBenchKwargs,
    DecisionKwargs,
    total=False,
):
    precisions: Annotated[
        Sequence[str],
        Option(
            "fp32,int8,int4 by default; fp32 with --sizes or --target-kl.",
            DEFAULT_PRECISIONS,
            parse=parse_list,
        ),
    ]


class CompareKwargs(DecisionKwargs, total=False):
    languages: Annotated[
        str | Sequence[str],
        Option("Compare only these, such as eng_latn,deu_latn.", (), parse=parse_list),
    ]


class BenchKwargs(ModelKwargs, DataSourceKwargs, ProviderKwargs, BenchPlanKwargs, total=False):
    threads: Annotated[
        int | Sequence[int],
        Option("Thread counts such as 1,2,4; all cores by default.", (), parse=parse_int_list),
    ]
    limit: Annotated[
        int, Option("Items of each language; 5 by default.", DEFAULT_BENCH_LIMIT, panel=DATA_PANEL)
    ]


class BundleKwargs(ModelFileKwargs, DataKwargs, total=False):
    wheels: Annotated[bool, Option("Add wheels of gpiqa and its dependencies.", False)]
    minimal: Annotated[bool, Option("Only the wheels that run, bench and compare need.", False)]
    platform: Annotated[str | None, Option("The target platform, such as linux-aarch64.")]
    python_version: Annotated[str | None, Option("The target's Python version, such as 3.12.")]
    own_wheel: Annotated[PathLike | None, Option("A wheel of gpiqa built for the target.")]


class HarnessKwargs(ModelFileKwargs, RuntimeKwargs, total=False):
    pass
