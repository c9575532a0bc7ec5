"""Reads a checkpoint's tensors one at a time, or makes random ones."""

import logging
import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftline.checkpoint import Checkpoint
from draftline.errors import DraftlineError
from draftline.runtime.architecture import Architecture

log = logging.getLogger(__name__)

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class Weights(Protocol):
    def get(self, name: str) -> Tensor | None:
        """None if this architecture has no such tensor."""


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        self._paths: dict[str, Path] = {}
        slices: dict[str, Any] = {}
        for path in checkpoint.weight_files():
            try:
                file = safe_open(path, "pt", backend="pread")
            except (OSError, SafetensorError) as error:
                raise checkpoint.broken(path.name, error) from error
            names = file.keys()
            self._paths |= dict.fromkeys(names, path)
            slices |= {name: file.get_slice(name) for name in names}

        self._shapes = architecture.shapes()
        if "lm_head.weight" in slices:  # even if the config ties it
            self._shapes["lm_head.weight"] = self._shapes["model.embed_tokens.weight"]
        if unused := sorted(name for name in slices.keys() - self._shapes.keys() if "rotary_emb" not in name):
            log.warning(
                "config.json of %s has no use for %d tensors, such as %s.", checkpoint.name, len(unused), unused[0]
            )
        for name, shape in self._shapes.items():
            found = slices.get(name)
            if found is None:
                problem = "is missing"
            elif tuple(found.get_shape()) != shape:
                problem = f"has the shape {tuple(found.get_shape())} and not {shape}"
            elif found.get_dtype() not in _FLOAT_TYPES:
                problem = f"is quantised ({found.get_dtype()})"
            else:
                continue
            raise DraftlineError(
                f"In model {checkpoint.name!r}, the tensor {name} {problem}. "
                "Use unquantised weights that match config.json."
            )

    def get(self, name: str) -> Tensor | None:
        if name not in self._shapes:
            return None
        # Mapped anew for each tensor. A lasting mapping would stay resident beside the packed copy.
        tensor: Tensor = safe_open(self._paths[name], "pt").get_tensor(name)
        return tensor


class RandomWeights:
    """The same in every process, so that a split server agrees with a single one."""

    def __init__(self, architecture: Architecture) -> None:
        self._shapes = architecture.shapes()
        self._dtype = architecture.stored_dtype

    def get(self, name: str) -> Tensor | None:
        if name not in self._shapes:
            return None
        tensor = torch.empty(self._shapes[name], dtype=self._dtype)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        bound = tensor.shape[-1] ** -0.5
        return tensor.uniform_(-bound, bound, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
