"""Options that control how a model is executed."""

import functools
from collections.abc import Mapping
from typing import Annotated, TypedDict

from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.options.definition import Option
from gpiqa_ort.options.parsers import parse_mapping

ENGINES = ("auto", "plain", "batched")
TARGETS = ("x86", "arm-dotprod", "arm-neon")
_option = functools.partial(Option, panel="Runtime")


class ProviderKwargs(TypedDict, total=False):
    """The runtime options that also apply to stock ONNX Runtime, which `bench` measures."""

    provider: Annotated[
        str, _option("An execution provider, such as cpu (default) or cuda.", "cpu")
    ]
    provider_options: Annotated[
        Mapping[str, object] | None,
        _option("NAME=VALUE. Repeatable.", flag="--provider-option", parse=parse_mapping),
    ]
    provider_library: Annotated[PathLike | None, _option("A plugin provider's shared library.")]


class RuntimeKwargs(ProviderKwargs, total=False):
    engine: Annotated[
        str, _option("auto (default), batched, or plain for the unmodified graph.", "auto")
    ]
    threads: Annotated[int | None, _option("By default, the cores that the process may use.")]
    memory: Annotated[
        str | int | None, _option("A budget such as 1.5GB; by default, 80% of free memory.")
    ]
    kernels: Annotated[
        str | None,
        _option("avx512vnni, avxvnni, avx2, neondot, neon or portable; the fastest by default."),
    ]
    target: Annotated[
        str | None,
        _option("The arithmetic of x86, arm-dotprod or arm-neon; by default, the host's."),
    ]


class DistributedKwargs(TypedDict, total=False):
    shard: Annotated[str | None, _option("K/N: the Kth of N equal shards, from 1.")]
    ray: Annotated[str | None, _option("A Ray cluster's address, or local.")]
