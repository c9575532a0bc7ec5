"""Turns logits into picks. Target and draft models share this, and so they share their noise.

On a GPU, nothing here waits for the device before the picks are fetched.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftline.runtime.kv_cache import CachedSequence
from draftline_kernels.choice import Kernels, Triton
from draftline_kernels.pick import accept, pick
from draftline_kernels.transfer import upload
from draftline_proto.v1.common_pb2 import Sampling

GREEDY_BELOW = 1e-5
_SORTED_AT_ONCE = 1 << 25  # logits

Owners = Sequence[tuple[CachedSequence, int]]  # each sequence, and how many of the rows are its own


class _Filters(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float


def sample(
    logits: Tensor,  # [rows, vocab]; left as it is
    owners: Owners,
    kernels: Kernels,
) -> tuple[list[int], list[float]]:
    """Picks and confidences. A sequence's last row picks what follows all of its tokens, guesses included."""
    return pick(*_process(logits, owners, kernels), kernels)


def verify_drafts(logits: Tensor, sequences: Sequence[CachedSequence], kernels: Kernels) -> Tensor:  # [rows]
    """The picks, on the device, with each sequence's guesses as its draft. Those past a mismatch are REJECTED."""
    drafts = [sequence.tokens[sequence.length :] for sequence in sequences]
    owners = [(sequence, len(draft) + 1) for sequence, draft in zip(sequences, drafts, strict=True)]
    return accept(*_process(logits, owners, kernels), drafts, kernels)


def _process(logits: Tensor, owners: Owners, kernels: Kernels) -> tuple[Tensor, list[int | None], list[int]]:
    """The logits to pick from, and each row's seed and position."""
    seeds: list[int | None] = []
    positions: list[int] = []
    filters: list[tuple[_Filters | None, slice]] = []
    processed = logits
    for sequence, num_rows in owners:
        sampling, own = sequence.start.sampling, slice(len(seeds), len(seeds) + num_rows)
        is_greedy = sampling.temperature < GREEDY_BELOW
        # Of its rows, those that pick one of the first `min_tokens` tokens.
        num_early = sequence.start.num_prompt_tokens + sampling.min_tokens - (len(sequence.tokens) - num_rows + 1)
        is_adjusted = num_early > 0 or sampling.logit_bias or has_penalties(sampling)
        if processed is logits and (is_adjusted or not is_greedy):
            processed = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        if is_adjusted:
            _adjust(processed[own], sequence, num_early)
        asked = None if is_greedy else _Filters(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        filters.append((asked, own))
        seeds += [None if is_greedy else sampling.seed] * num_rows
        positions += range(len(sequence.tokens) - num_rows + 1, len(sequence.tokens) + 1)

    for asked, neighbours in groupby(filters, key=lambda pair: pair[0]):
        if asked is None:
            continue
        slices = [own for _, own in neighbours]
        if isinstance(kernels, Triton):  # a launch costs more than its work, so those that ask alike go together
            for rows in processed[slices[0].start : slices[-1].stop].split(max(1, _SORTED_AT_ONCE // logits.shape[1])):
                _filter(rows, asked, may_wait=False)
        else:
            for own in slices:
                _filter(processed[own], asked, may_wait=True)
    return processed, seeds, positions


def has_penalties(sampling: Sampling) -> bool:
    return bool(sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty not in (0, 1))


def _adjust(rows: Tensor, sequence: CachedSequence, num_early: int) -> None:
    """Bias, penalties and `min_tokens`. Ids can lie past a draft model's vocabulary."""
    sampling, vocab, device = sequence.start.sampling, rows.shape[1], rows.device
    if biases := {token: bias for token, bias in sampling.logit_bias.items() if 0 <= token < vocab}:
        rows[:, upload(list(biases), device)] += upload(list(biases.values()), device, rows.dtype)
    if has_penalties(sampling):
        _penalise(rows, sequence)
    if num_early > 0 and (held_back := [id_ for id_ in sequence.start.stop_token_ids if id_ < vocab]):
        rows[:num_early].index_fill_(1, upload(held_back, device), -torch.inf)


def _penalise(rows: Tensor, sequence: CachedSequence) -> None:
    sampling, (num_rows, vocab), device = sequence.start.sampling, rows.shape, rows.device
    # Only the columns of tokens that occur can change.
    ids, columns = np.unique(sequence.tokens, return_inverse=True)
    num_prompt, num_shared = sequence.start.num_prompt_tokens, len(sequence.tokens) - num_rows + 1
    prompted = np.bincount(columns[:num_prompt], minlength=len(ids)) > 0
    added = np.zeros((num_rows, len(ids)), np.int32)  # each row counts the output and the guesses before it
    added[0] = np.bincount(columns[num_prompt:num_shared], minlength=len(ids))
    added[np.arange(1, num_rows), columns[num_shared:]] = 1
    known = ids < vocab
    present, in_prompt = upload(ids[known], device), upload(prompted[known], device, torch.bool)
    counts = upload(added.cumsum(axis=0)[:, known], device, rows.dtype)

    values = rows[:, present]
    if penalty := sampling.repetition_penalty:
        penalised = torch.where(values > 0, values / penalty, values * penalty)
        values = torch.where(in_prompt | (counts > 0), penalised, values)
    rows[:, present] = values - counts * sampling.frequency_penalty - counts.sign() * sampling.presence_penalty


def _filter(rows: Tensor, sampling: _Filters, may_wait: bool) -> None:
    """Temperature, top-k, top-p and min-p. The top token always stays."""
    rows -= rows.amax(dim=1, keepdim=True)  # first, so that a tiny temperature can't overflow
    rows /= sampling.temperature
    candidates = None  # descending; all that the filters so far have left, but for ties
    if 0 < sampling.top_k < rows.shape[1]:
        candidates = rows.topk(sampling.top_k, dim=1).values
        rows.masked_fill_(rows < candidates[:, -1:], -torch.inf)
    if 0 < sampling.top_p < 1:
        if candidates is None and not may_wait:
            candidates = rows.sort(dim=1, descending=True).values
        rows.masked_fill_(rows < _nucleus_floor(rows, candidates, sampling.top_p), -torch.inf)
    if sampling.min_p:
        rows.masked_fill_(rows.exp() < sampling.min_p, -torch.inf)


def _nucleus_floor(rows: Tensor, candidates: Tensor | None, top_p: float) -> Tensor:  # [rows, 1]
    """The lowest logit within top-p. On a CPU, sorting a whole vocabulary is slow and seldom needed, so it widens."""
    total = rows.logsumexp(dim=1, keepdim=True)
    vocab = rows.shape[1]
    best = rows.topk(min(64, vocab), dim=1).values if candidates is None else candidates
    while True:
        is_short = (best - total).exp().cumsum(dim=1) < top_p
        if candidates is not None or best.shape[1] == vocab or not is_short[:, -1].any():
            return best.gather(1, is_short[:, :-1].sum(dim=1, keepdim=True))
        best = rows.topk(min(best.shape[1] * 32, vocab), dim=1).values
