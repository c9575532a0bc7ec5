"""Turns logits into picks. Target and draft models share this, and so they share their noise."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftline.runtime.kv_cache import CachedSequence
from draftline_kernels.native import Variant
from draftline_kernels.pick import pick
from draftline_proto.v1.common_pb2 import Logprobs, Sampling

GREEDY_BELOW = 1e-5


def sample(
    logits: Tensor,  # [rows, vocab]; left as it is
    owners: Sequence[tuple[CachedSequence, int]],  # each sequence, and how many of the rows are its own
    variant: Variant | None,
) -> tuple[list[int], list[float]]:
    """Picks and confidences. A sequence's last row picks what follows all of its tokens, guesses included."""
    seeds: list[int | None] = []
    positions: list[int] = []
    processed = logits
    for sequence, num_rows in owners:
        sampling = sequence.start.sampling
        is_greedy = sampling.temperature < GREEDY_BELOW
        # Of its rows, those that pick one of the first `min_tokens` tokens.
        num_early = sequence.start.num_prompt_tokens + sampling.min_tokens - (len(sequence.tokens) - num_rows + 1)
        if not is_greedy or num_early > 0 or sampling.logit_bias or has_penalties(sampling):
            if processed is logits:
                processed = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
            rows = processed[len(seeds) : len(seeds) + num_rows]
            _adjust(rows, sequence)
            if num_early > 0:
                rows[:num_early, [id_ for id_ in sequence.start.stop_token_ids if id_ < rows.shape[1]]] = -torch.inf
            if not is_greedy:
                _filter(rows, sampling)
        seeds += [None if is_greedy else sampling.seed] * num_rows
        positions += range(len(sequence.tokens) - num_rows + 1, len(sequence.tokens) + 1)
    return pick(processed, seeds, positions, variant)


def has_penalties(sampling: Sampling) -> bool:
    return bool(sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty not in (0, 1))


def _adjust(rows: Tensor, sequence: CachedSequence) -> None:
    """Bias and penalties. Ids can lie past a draft model's vocabulary."""
    sampling, (num_rows, vocab) = sequence.start.sampling, rows.shape
    if biases := {token: bias for token, bias in sampling.logit_bias.items() if 0 <= token < vocab}:
        rows[:, list(biases)] += rows.new_tensor(list(biases.values()))
    if not has_penalties(sampling):
        return

    # Only the columns of tokens that occur can change.
    present, columns = torch.tensor(sequence.tokens, device=rows.device).unique(return_inverse=True)
    num_prompt, num_shared = sequence.start.num_prompt_tokens, len(sequence.tokens) - num_rows + 1
    in_prompt = columns[:num_prompt].bincount(minlength=len(present)) > 0
    counts = rows.new_zeros(num_rows, len(present))  # each row counts the output and the guesses before it
    counts[0] = columns[num_prompt:num_shared].bincount(minlength=len(present))
    counts[range(1, num_rows), columns[num_shared:]] = 1
    known = present < vocab
    present, in_prompt, counts = present[known], in_prompt[known], counts.cumsum(dim=0)[:, known]

    values = rows[:, present]
    if penalty := sampling.repetition_penalty:
        penalised = torch.where(values > 0, values / penalty, values * penalty)
        values = torch.where(in_prompt | (counts > 0), penalised, values)
    rows[:, present] = values - counts * sampling.frequency_penalty - counts.sign() * sampling.presence_penalty


def _filter(rows: Tensor, sampling: Sampling) -> None:
    """Temperature, top-k, top-p and min-p. The top token always stays."""
    rows -= rows.amax(dim=1, keepdim=True)  # first, so that a tiny temperature can't overflow
    rows /= sampling.temperature
    candidates = None  # descending; all that the filters so far have left, but for ties
    if 0 < sampling.top_k < rows.shape[1]:
        candidates = rows.topk(sampling.top_k, dim=1).values
        rows.masked_fill_(rows < candidates[:, -1:], -torch.inf)
    if 0 < sampling.top_p < 1:
        rows.masked_fill_(rows < _nucleus_floor(rows, candidates, sampling.top_p), -torch.inf)
    if sampling.min_p:
        rows.masked_fill_(rows.exp() < sampling.min_p, -torch.inf)


def _nucleus_floor(rows: Tensor, candidates: Tensor | None, top_p: float) -> Tensor:  # [rows, 1]
    """The lowest logit within top-p. Sorting a whole vocabulary is slow and seldom needed, so it widens."""
    total = rows.logsumexp(dim=1, keepdim=True)
    vocab = rows.shape[1]
    best = rows.topk(min(64, vocab), dim=1).values if candidates is None else candidates
    while True:
        is_short = (best - total).exp().cumsum(dim=1) < top_p
        if candidates is not None or best.shape[1] == vocab or not is_short[:, -1].any():
            return best.gather(1, is_short[:, :-1].sum(dim=1, keepdim=True))
        best = rows.topk(min(best.shape[1] * 32, vocab), dim=1).values


def logprobs(
    logits: Tensor,  # [rows, vocab], unprocessed
    picks: Sequence[int],  # [rows]
    num_top: int,
) -> list[Logprobs]:
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(dim=1)
    top, top_ids = scores.topk(min(num_top, scores.shape[1]), dim=1)
    rows = zip(scores[range(len(picks)), list(picks)].tolist(), top_ids.tolist(), top.tolist(), strict=True)
    return [Logprobs(logprob=own, top_token_ids=ids, top_logprobs=values) for own, ids, values in rows]
