"""Execution providers: their names, options and devices. The only module that detects GPUs."""

import contextlib
import ctypes
import importlib
import io
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnxruntime as ort

from gpiqa_ort.common.errors import GpiqaError, get_first_line

CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_CUDA_DEFAULT_OPTIONS = {
    "use_tf32": "0"
}  # TF32 rounds the inputs of fp32 matmuls to 10 mantissa bits
_FLASH, _MEMORY_EFFICIENT, _UNFUSED = 1, 2, 16  # bits of CUDA's option `sdpa_kernel`
_NAME_SUFFIX = "executionprovider"
_ALIASES = {"directml": "dml"}
# Short name -> IO binding device type. Other providers use host memory.
_DEVICE_TYPES = {"cuda": "cuda", "tensorrt": "cuda", "nvtensorrtrtx": "cuda", "dml": "dml"}


def _get_short_name(provider_name: str) -> str:
    name = provider_name.lower().removesuffix(_NAME_SUFFIX)
    return _ALIASES.get(name, name)


def get_device_type(provider_name: str) -> str:
    """Return where the provider's tensors reside: "cuda", "dml", or "cpu" for host memory."""
    return _DEVICE_TYPES.get(_get_short_name(provider_name), "cpu")


@dataclass(frozen=True)
class Provider:
    name: str = CPU
    options: Mapping[str, str] = field(default_factory=dict)
    is_plugin: bool = False

    @property
    def device(self) -> tuple[str, int]:
        """The device type and device id, as IO binding takes them."""
        device_type = get_device_type(self.name)
        return device_type, int(self.options.get("device_id", 0)) if device_type != "cpu" else 0

    @property
    def arena_name(self) -> str:
        """The built-in memory arena that holds the activations."""
        return f"gpu:{self.device[1]}" if self.name == _CUDA and not self.is_plugin else "cpu:0"

    @property
    def fused_attention_dtypes(self) -> tuple[str, ...]:
        """The types for which GroupQueryAttention takes a batch of unequal lengths in place."""
        if self.name == CPU:
            return "float32", "float16"
        return ("float16",) if self.device[0] == "cuda" else ()

    def with_exact_allocation(self) -> "Provider":
        """Return a provider whose arena does not round its size up to a power of two."""
        return self._with_cuda_default("arena_extend_strategy", "kSameAsRequested")

    def without_cudnn_attention(self) -> "Provider":
        """From Hopper on, CUDA prefers cuDNN's attention, which builds a kernel for each shape."""
        return self._with_cuda_default("sdpa_kernel", str(_FLASH | _MEMORY_EFFICIENT | _UNFUSED))

    def _with_cuda_default(self, option: str, value: str) -> "Provider":
        return (
            replace(self, options={option: value, **self.options}) if self.name == _CUDA else self
        )

    def get_free_device_bytes(self) -> int | None:
        """Return the free memory of a CUDA device, within `gpu_mem_limit`. Otherwise None."""
        device_type, device_id = self.device
        if device_type != "cuda" or (free_bytes := _query_free_cuda_bytes(device_id)) is None:
            return None
        return min(free_bytes, int(self.options.get("gpu_mem_limit", free_bytes)))

    def configure_session(self, session_options: Any) -> list[tuple[str, dict[str, str]]] | None:
        """Adapt `session_options` to this provider, and load the libraries that it needs.

        Return the `providers` argument of InferenceSession, which is None for a plugin.
        """
        device_type, device_id = self.device
        providers = None
        if self.is_plugin:
            devices = [device for device in _list_plugin_devices() if device.ep_name == self.name]
            session_options.add_provider_for_devices(devices[:1], dict(self.options))
        else:
            providers = [(self.name, dict(self.options))]
            if device_type == "cuda" and self.name != _CUDA:  # TensorRT falls back to CUDA
                providers.append((_CUDA, _CUDA_DEFAULT_OPTIONS | {"device_id": str(device_id)}))
        if device_type == "cuda":
            with contextlib.redirect_stdout(io.StringIO()):
                ort.preload_dlls()  # finds CUDA libraries that were installed with pip
        if device_type == "dml":
            session_options.enable_mem_pattern = False
        return providers


def find_provider(
    name: str, options: Mapping[str, object] | None = None, library: Path | None = None
) -> Provider:
    """Return the installed provider with the full or short `name`.

    `library` is the shared library of a plugin provider.
    """
    string_options = {key: str(value) for key, value in (options or {}).items()}
    if library is None and name.isidentifier() and _get_short_name(name) != "cpu":
        with contextlib.suppress(
            ModuleNotFoundError
        ):  # pip-installed plugins follow this naming scheme
            package = importlib.import_module(f"onnxruntime_ep_{_get_short_name(name)}")
            library = Path(package.get_library_path())
    if library and not any(
        _get_short_name(device.ep_name) == _get_short_name(name)
        for device in _list_plugin_devices()
    ):
        try:
            ort.register_execution_provider_library(name, str(library.resolve()))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise GpiqaError(f"could not load {library}: {get_first_line(error)}") from error
    plugin_names = [device.ep_name for device in _list_plugin_devices()] if library else []
    available_names = list(dict.fromkeys([*plugin_names, *ort.get_available_providers()]))
    for full_name in available_names:
        if _get_short_name(full_name) == _get_short_name(name):
            if full_name == _CUDA:
                string_options = _CUDA_DEFAULT_OPTIONS | string_options
            return Provider(full_name, string_options, full_name in plugin_names)
    raise GpiqaError(
        f"the provider {name!r} is not installed or found no device; available: "
        f"{', '.join(available_names)} (docs/models.md says how to add one)"
    )


def _query_free_cuda_bytes(device_id: int) -> int | None:
    """Ask the driver, since ONNX Runtime has no such function. Each call returns 0 on success."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free_bytes, total_bytes = ctypes.c_size_t(), ctypes.c_size_t()
    if (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), device_id)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    ):
        return None
    if not driver.cuCtxPushCurrent_v2(context):
        driver.cuMemGetInfo_v2(ctypes.byref(free_bytes), ctypes.byref(total_bytes))
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    driver.cuDevicePrimaryCtxRelease_v2(device)
    return free_bytes.value if total_bytes.value else None


def _list_plugin_devices() -> list[Any]:
    return [device for device in ort.get_ep_devices() if device.ep_name != CPU]
