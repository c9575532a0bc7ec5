from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from draftline_kernels.native import Variant, address, extension, huge_pages

FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_INT8 = 3
_INPUT_STEP = 4  # as in kernels.h


class PackedLinear:
    """Weights rearranged into the layout of panels.h. No value changes, unless they are quantised."""

    def __init__(
        self, weights: Sequence[Tensor], bias: Tensor | None, variant: Variant, gated: bool, quantize: bool
    ) -> None:
        self._num_inputs, scales = weights[0].shape[1], None
        if quantize:
            weights, scales = _quantized(weights)
        dtype, width = weights[0].dtype, variant.width
        self._variant = variant
        self._gated = gated
        self._format = _INT8 if quantize else FORMATS[dtype]
        self._num_outputs = sum(map(len, weights)) // (2 if gated else 1)

        order = torch.arange(4 * width)  # which column of a panel lies at each place
        if dtype == torch.bfloat16:
            order = order.view(2, 2, width).transpose(1, 2).flatten()
        self._places = order.argsort()

        # Only the rows' addresses are rearranged here. C then copies each weight once, straight to its place.
        depth = weights[0].shape[1]
        row_bytes = depth * dtype.itemsize
        rows = [address(part, len(part), depth, dtype=dtype) + torch.arange(len(part)) * row_bytes for part in weights]
        sources = _into_panels(torch.cat(rows), width, gated)[:, order].contiguous()
        num_pairs = -(-depth // _INPUT_STEP) * _INPUT_STEP // 2
        self._panels = huge_pages.empty((2, 2, len(sources), num_pairs, 2 * width), dtype)
        extension.pack(variant.index, sources.data_ptr(), self._panels.data_ptr(), len(sources), depth, self._format)
        self._scales = None if scales is None else _into_panels(scales, width, gated).contiguous()
        self._bias = None if bias is None else _into_panels(bias.float(), width, gated).contiguous()
        self.shape = (self._num_outputs, self._num_inputs)

    def native_args(self) -> tuple[int, int, int, int]:
        """The Product of kernels.h."""
        scales, bias = (0 if each is None else each.data_ptr() for each in (self._scales, self._bias))
        return self._panels.data_ptr(), scales, bias, self._format

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        num_rows = x.shape[0]
        out = torch.empty(num_rows, self._num_outputs, dtype=torch.float32)
        extension.matmul(
            self._variant.index,
            address(x, num_rows, self._num_inputs),
            *self.native_args()[:3],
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
        places = self._places[ids % size]
        pairs = self._panels[places // (size // 2), :, ids // size, :, places % (size // 2)]  # [ids, 2, inputs / 2]
        rows = pairs.transpose(1, 2).flatten(1)
        if self._scales is not None:
            rows = rows.view(torch.int8) * self._scales.view(-1, 1)[ids]
        return rows[:, : self._num_inputs]


def _quantized(weights: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """8 bits a weight, two to an element, and one scale for each output."""
    parts, scales = [], []
    for weight in weights:
        parts.append(torch.zeros(len(weight), -(-weight.shape[1] // 2), dtype=torch.int16))
        rounded = parts[-1].view(torch.int8)[:, : weight.shape[1]]
        for piece, out in zip(weight.split(256), rounded.split(256), strict=True):  # no wide copy of it all
            scales.append(piece.abs().amax(dim=1).float().clamp(min=1e-30) / 127)
            out.copy_((piece / scales[-1][:, None]).round_())
    return parts, torch.cat(scales)


def _into_panels(columns: Tensor, width: int, gated: bool) -> Tensor:  # [outputs] -> [panels, 4 * width]
    def padded(values: Tensor, multiple: int) -> Tensor:
        return functional.pad(values, (0, -len(values) % multiple))

    if gated:
        columns = torch.stack([padded(half, width).view(-1, width) for half in columns.chunk(2)], dim=1).flatten()
    return padded(columns, 4 * width).view(-1, 4 * width)
