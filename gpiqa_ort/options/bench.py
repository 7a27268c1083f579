"""The options that decide what `bench` measures, on its own or within a sweep."""

import functools
from collections.abc import Sequence
from typing import Annotated, TypedDict

from gpiqa_ort.options.definition import Option
from gpiqa_ort.options.parsers import parse_int_list

DEFAULT_BENCH_LIMIT = 5
_option = functools.partial(Option, panel="Bench")


class BenchPlanKwargs(TypedDict, total=False):
    prompt_lengths: Annotated[
        int | Sequence[int], _option("In tokens; 32,128,512 by default.", (), parse=parse_int_list)
    ]
    new_tokens: Annotated[int, _option("Tokens decoded after each prompt; 32 by default.", 32)]
    repeats: Annotated[int, _option("Timed iterations; 5 by default.", 5)]
    warmup: Annotated[int, _option("Untimed iterations; 1 by default.", 1)]


class SweepBenchKwargs(BenchPlanKwargs, total=False):
    """A sweep's `threads` and `limit` apply to its runs, so those of its bench have a prefix."""

    bench: Annotated[
        bool, _option("Measure latency and memory; on by default.", True, "--bench/--no-bench")
    ]
    bench_threads: Annotated[
        int | Sequence[int],
        _option("Thread counts such as 1,2,4; --threads by default.", (), parse=parse_int_list),
    ]
    bench_limit: Annotated[
        int, _option("Items of each language to time; 5 by default.", DEFAULT_BENCH_LIMIT)
    ]
