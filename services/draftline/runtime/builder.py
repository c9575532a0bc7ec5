"""Turns a checkpoint's tensors into operations on a backend."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from draftline.runtime.architecture import Architecture
from draftline.runtime.backend import Backend
from draftline.runtime.weights import Weights
from draftline_kernels.choice import Kernels
from draftline_kernels.experts import ExpertMlps, expert_mlps
from draftline_kernels.matmul import Linear, linear
from draftline_kernels.norm import rms_norm


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float
    kernels: Kernels

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, self.kernels)


@dataclass(frozen=True)
class Builder:
    architecture: Architecture
    weights: Weights
    backend: Backend

    def vector(self, name: str) -> Tensor:
        tensor = self.weights.get(name)
        assert tensor is not None, name
        return tensor.to(self.backend.device, self.backend.dtype, copy=True)

    def matrix(self, name: str) -> Tensor | None:
        tensor = self.weights.get(f"{name}.weight")
        return None if tensor is None else tensor.to(self.backend.device, self.backend.weight_dtype(tensor.dtype))

    def norm(self, name: str) -> Norm:
        return Norm(self.vector(f"{name}.weight"), self.architecture.eps, self.backend.kernels)

    def expert_mlps(self, names: list[str]) -> ExpertMlps:
        weights = (self._matrices(f"{name}.{part}_proj" for part in ("gate", "up", "down")) for name in names)
        return expert_mlps(weights, len(names), self.backend.kernels, self.backend.quantize)

    def linear(self, *names: str, gated: bool = False) -> Linear:
        weights = self._matrices(names)
        has_bias = self.weights.get(f"{names[0]}.bias") is not None
        bias = torch.cat([self.vector(f"{name}.bias") for name in names]) if has_bias else None
        return linear(weights, bias, self.backend.kernels, gated=gated, quantize=self.backend.quantize)

    def _matrices(self, names: Iterable[str]) -> list[Tensor]:
        return [matrix for name in names if (matrix := self.matrix(name)) is not None]
