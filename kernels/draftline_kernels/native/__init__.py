"""Loads the compiled kernels and chooses the variant that suits this CPU."""

import importlib
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

try:
    extension: Any = importlib.import_module("draftline_kernels.native._cpu")
except ImportError:
    extension = None


@dataclass(frozen=True)
class Variant:
    """The kernels as compiled for one instruction set."""

    index: int
    name: str
    width: int  # floats in a vector


def variants() -> list[Variant]:
    """Those that this CPU can run, fastest first. Empty if the kernels weren't compiled."""
    found = extension.variants() if extension else []
    return [Variant(index, name, width) for index, (name, width) in enumerate(found)]


def choose_variant() -> Variant | None:
    """The fastest, or the one that DRAFTLINE_KERNELS names. None stands for the torch references."""
    by_name: dict[str, Variant | None] = {variant.name: variant for variant in variants()}
    by_name["torch"] = None
    name = os.environ.get("DRAFTLINE_KERNELS") or next(iter(by_name))
    if name not in by_name:
        raise ValueError(f"DRAFTLINE_KERNELS is {name!r}. On this machine, use one of: {', '.join(by_name)}.")
    return by_name[name]


def set_threads(count: int) -> int:
    """Sizes the one pool that torch and the kernels share. Returns how many threads the kernels get."""
    torch.set_num_threads(count)
    return int(extension.set_threads(count)) if extension else count


def address(tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    """Where C finds a tensor, once it is known to be just what C takes it for."""
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_contiguous() or not tensor.is_cpu:
        raise ValueError(
            f"Expected a contiguous {dtype} CPU tensor of shape {shape}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
        )
    return tensor.data_ptr()


if extension:
    extension.set_threads(torch.get_num_threads())
