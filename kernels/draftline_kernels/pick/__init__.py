"""The pick at each row: argmax(logits + Gumbel noise), with noise that a seed and a position fix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftline_kernels.native import Variant
from draftline_kernels.pick import cpu, reference

NO_PICK = -1  # the row holds NaN or +inf, or nothing but -inf


def pick(
    logits: Tensor,  # [rows, vocab], already processed
    seeds: Sequence[int | None],  # [rows]; None is greedy
    positions: Sequence[int],  # [rows], absolute, of the token being picked
    variant: Variant | None,
) -> tuple[list[int], list[float]]:
    """Returns the picks, and for each the maximum of softmax(logits + noise)."""
    keys = [
        (0, 0, 0) if seed is None else (1, *reference.noise_key(seed, position))
        for seed, position in zip(seeds, positions, strict=True)
    ]
    packed = torch.tensor(keys, dtype=torch.int64, device=logits.device)
    picks, confidences = cpu.pick(logits, packed, variant) if variant else reference.pick(logits, packed)
    return picks.tolist(), confidences.tolist()
