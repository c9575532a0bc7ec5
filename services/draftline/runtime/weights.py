"""Reads a checkpoint's tensors one at a time, or makes random ones."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftline.checkpoint import Checkpoint
from draftline.errors import DraftlineError
from draftline.runtime.architecture import Shapes

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64", "bfloat16", "float16", "float32", "float64")


class Weights(Protocol):
    def get(self, name: str) -> Tensor | None:
        """None if this architecture has no such tensor."""


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Tensor]


def list_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """From the headers of its safetensors files."""
    tensors = {}
    for path in checkpoint.weight_files():
        try:
            file = safe_open(path, "pt", backend="pread")
        except (OSError, SafetensorError) as error:
            raise checkpoint.broken(path.name, error) from error
        names = file.keys()
        for name in names:
            found = file.get_slice(name)
            read = functools.partial(_read, path, name)
            tensors[name] = StoredTensor(tuple(found.get_shape()), found.get_dtype(), read)
    return tensors


def _read(path: Path, name: str) -> Tensor:
    # Mapped anew for each tensor. A lasting mapping would stay resident beside the packed copy.
    tensor: Tensor = safe_open(path, "pt").get_tensor(name)
    return tensor


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, tensors: dict[str, StoredTensor], shapes: Shapes) -> None:
        for name, shape in shapes.items():
            found = tensors.get(name)
            if found is None:
                problem = "is missing"
            elif found.shape != shape:
                problem = f"has the shape {found.shape} and not {shape}"
            elif found.dtype not in _FLOAT_TYPES:
                problem = f"is quantised ({found.dtype})"
            else:
                continue
            raise DraftlineError(
                f"In model {checkpoint.name!r}, the tensor {name} {problem}. "
                "Use unquantised weights that match config.json."
            )
        self._tensors = {name: tensors[name] for name in shapes}
        self.unused = sorted(name for name in tensors.keys() - shapes.keys() if "rotary_emb" not in name)

    def get(self, name: str) -> Tensor | None:
        return self._tensors[name].read() if name in self._tensors else None


class RandomWeights:
    """The same in every process, so that a split server agrees with a single one."""

    def __init__(self, shapes: Shapes, dtype: torch.dtype) -> None:
        self._shapes = shapes
        self._dtype = dtype

    def get(self, name: str) -> Tensor | None:
        if name not in self._shapes:
            return None
        tensor = torch.empty(self._shapes[name], dtype=self._dtype)
        if name.endswith(".weight") and tensor.dim() == 1:  # a norm
            return tensor.fill_(1)
        bound = tensor.shape[-1] ** -0.5
        return tensor.uniform_(-bound, bound, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
