from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from draftline_kernels.native import Variant, address, extension, huge_pages

FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.int8: 3}


class PackedLinear:
    """Weights rearranged into the panels of cpu.h. No value changes, unless they are quantised."""

    def __init__(
        self, weights: Sequence[Tensor], bias: Tensor | None, variant: Variant, gated: bool, quantize: bool
    ) -> None:
        scales = None
        if quantize:
            weights, scales = _quantized(weights)
        dtype, width = weights[0].dtype, variant.width
        self._variant = variant
        self._gated = gated
        self._format = FORMATS[dtype]
        self._num_outputs = sum(map(len, weights)) // (2 if gated else 1)
        self._num_inputs = weights[0].shape[1]

        order = torch.arange(4 * width)  # which column of a panel lies at each place
        if dtype == torch.bfloat16:
            order = order.view(2, 2, width).transpose(1, 2).flatten()
        self._places = order.argsort()

        # Only the rows' addresses are rearranged here. C then copies each weight once, straight to its place.
        row_bytes = self._num_inputs * dtype.itemsize
        rows = [
            address(part, len(part), self._num_inputs, dtype=dtype) + torch.arange(len(part)) * row_bytes
            for part in weights
        ]
        sources = _into_panels(torch.cat(rows), width, gated)[:, order].contiguous()
        self._panels = huge_pages.empty((len(sources), self._num_inputs, 4 * width), dtype)
        extension.pack(
            variant.index, sources.data_ptr(), self._panels.data_ptr(), len(sources), self._num_inputs, self._format
        )
        self._scales = None if scales is None else _into_panels(scales, width, gated).contiguous()
        self._bias = None if bias is None else _into_panels(bias.float(), width, gated).contiguous()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        num_rows = x.shape[0]
        out = torch.empty(num_rows, self._num_outputs, dtype=torch.float32)
        extension.matmul(
            self._variant.index,
            address(x, num_rows, self._num_inputs),
            self._panels.data_ptr(),
            0 if self._scales is None else self._scales.data_ptr(),
            0 if self._bias is None else self._bias.data_ptr(),
            address(residual, num_rows, self._num_outputs),
            out.data_ptr(),
            num_rows,
            self._num_inputs,
            self._num_outputs,
            self._format,
            self._gated,
        )
        return out

    def lookup(self, ids: Tensor) -> Tensor:
        size = len(self._places)
        rows = self._panels[ids // size, :, self._places[ids % size]]
        return rows if self._scales is None else rows * self._scales.view(-1, 1)[ids]


def _quantized(weights: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """8 bits a weight, and one scale for each output."""
    parts, scales = [], []
    for weight in weights:
        parts.append(torch.empty(weight.shape, dtype=torch.int8))
        for piece, out in zip(weight.split(256), parts[-1].split(256), strict=True):  # no wide copy of it all
            scales.append(piece.abs().amax(dim=1).float().clamp(min=1e-30) / 127)
            out.copy_((piece / scales[-1][:, None]).round_())
    return parts, torch.cat(scales)


def _into_panels(columns: Tensor, width: int, gated: bool) -> Tensor:  # [outputs] -> [panels, 4 * width]
    def padded(values: Tensor, multiple: int) -> Tensor:
        return functional.pad(values, (0, -len(values) % multiple))

    if gated:
        columns = torch.stack([padded(half, width).view(-1, width) for half in columns.chunk(2)], dim=1).flatten()
    return padded(columns, 4 * width).view(-1, 4 * width)
