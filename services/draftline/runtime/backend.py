"""Where a model runs: the device, the arithmetic and the kernels."""

import functools
import logging
from dataclasses import dataclass

import torch

from draftline import machine
from draftline.errors import DraftlineError
from draftline_kernels import native

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype  # of the arithmetic and the KV cache
    variant: native.Variant | None  # None runs the torch references
    threads: int
    quantize: bool = False

    @property
    def device_name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{machine.cpu_name()} ({self.variant.name if self.variant else 'torch'})"

    @property
    def hardware_id(self) -> str:
        if self.device.type == "cuda":
            return str(torch.cuda.get_device_properties(self.device).uuid)
        return machine.hardware_id()

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        """On the CPU, float32 arithmetic reads narrower weights as they are stored."""
        widens = self.device.type == "cpu" and self.dtype == torch.float32 and stored.itemsize < 4
        return stored if widens else self.dtype

    def free_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return machine.free_memory_bytes()


def choose_backend(device_name: str, dtype_name: str, stored_dtype: torch.dtype) -> Backend:
    device = _find_device(device_name)
    if dtype_name != "auto":
        dtype = getattr(torch, dtype_name)
    else:
        dtype = torch.float32 if device.type == "cpu" else stored_dtype
    threads = machine.compute_threads()
    kernel_threads = native.set_threads(threads)
    variant = _cpu_kernels(threads, kernel_threads) if device.type == "cpu" and dtype == torch.float32 else None
    return Backend(device, dtype, variant, threads)


def _find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise DraftlineError(f"Device {name!r} is not supported. Use --device auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise DraftlineError(f"torch finds no device {name!r}. Use --device cpu, or a CUDA build of torch.")
    return torch.device(kind, int(index)) if index else torch.device(kind)


@functools.cache  # so that it is said once
def _cpu_kernels(threads: int, kernel_threads: int) -> native.Variant | None:
    try:
        variant = native.choose_variant()
    except ValueError as error:
        raise DraftlineError(str(error)) from error
    if not native.variants():
        log.warning(
            "The C kernels are not built, so torch runs instead: slower, and speculation will rarely pay. "
            "Install a C compiler, then install Draftline again."
        )
    elif variant and kernel_threads < threads:
        log.warning("This build of torch shares no OpenMP runtime, so the C kernels run on one thread.")
    return variant
