"""The Triton kernels against the torch references, which run on the CPU in float64."""

import torch

from draftline.runtime.checks import check_close
from draftline.runtime.kv_cache import blocks_for
from draftline_kernels.attention import attend
from draftline_kernels.choice import Triton
from draftline_kernels.experts import expert_mlps
from draftline_kernels.matmul import linear
from draftline_kernels.norm import rms_norm
from draftline_kernels.paging import BLOCK_TOKENS, LayerCache, Span
from draftline_kernels.pick import NO_PICK, REJECTED, accept, cuda, pick
from draftline_kernels.rotary import rotate_and_store
from draftline_kernels.tiling import lay_out
from tests.gpu.rig import CPU


def compare(rig, run, dtype=None):
    """Calls run(kernels, put) in both ways. `put` rounds a tensor as the kernels get it, and moves it."""
    dtype, seed = dtype or rig.narrow, int(torch.randint(1 << 30, ()))
    torch.manual_seed(seed)
    got = run(Triton(), lambda tensor: tensor.to(rig.device, dtype))
    torch.manual_seed(seed)
    expected = run(None, lambda tensor: tensor.to(dtype).double())
    for own, wanted in zip(got, expected, strict=True):
        assert own.dtype == dtype and own.shape == wanted.shape
        check_close(own.to(CPU), wanted.to(dtype))
    return got


def paged(kernels, put, shape, extents):
    """A batch of (context, rows) in scattered blocks. NaN lies wherever nothing was written."""
    (heads, kv_heads, dim), counts = shape, [blocks_for(sum(extent)) + 1 for extent in extents]
    tables = torch.randperm(sum(counts)).split(counts)
    spans = [Span(*extent, table.tolist()) for extent, table in zip(extents, tables, strict=True)]
    qkv = put(torch.randn(sum(span.num_rows for span in spans), (heads + 2 * kv_heads) * dim))
    cache = LayerCache(sum(counts), kv_heads, dim, qkv.dtype, qkv.device, kernels)
    for part in cache.keys.mT, cache.values:
        content = torch.randn(part.shape)
        for span in spans:
            for position in range(span.start + span.num_rows, len(span.blocks) * BLOCK_TOKENS):
                content[span.blocks[position // BLOCK_TOKENS], :, position % BLOCK_TOKENS] = torch.nan
        part.copy_(put(content))
    return qkv, cache, spans


def attention(shape, extents, window=None, widening=0, **sight):
    def run(kernels, put):
        qkv, cache, spans = paged(kernels, put, shape, extents)
        out = attend(qkv, cache, lay_out(spans, qkv.device, kernels, widening), window, kernels, **sight)
        return [out.view(-1, shape[2])]

    return run


RAGGED = [(0, 1), (15, 2), (260, 1), (120, 16), (0, 35)]


def check_attention_of_ragged_batches_with_grouped_queries(rig):
    for shape in [(8, 2, 128), (2, 2, 16), (3, 1, 80), (7, 1, 64), (12, 1, 6)]:
        compare(rig, attention(shape, RAGGED))
    compare(rig, attention((4, 1, 32), RAGGED), torch.float32)


def check_attention_within_windows_and_ahead(rig):
    for window, widening in [(1, 0), (21, 0), (21, 130)]:
        compare(rig, attention((2, 1, 16), RAGGED, window, widening))
    for window, sees_ahead, is_anchored in [(None, True, False), (9, True, False), (9, False, True), (9, True, True)]:
        compare(rig, attention((2, 1, 16), RAGGED, window, sees_ahead=sees_ahead, is_anchored=is_anchored))


def check_attention_over_a_context_split_as_far_as_it_goes(rig):
    compare(rig, attention((2, 1, 16), [(3, 1), (4200 if rig.is_rehearsal else 40_000, 3), (300, 2)]))


def check_a_later_rows_nan_does_not_reach_earlier_rows(rig):
    for context in (0, 61, 254):
        qkv, cache, spans = paged(
            Triton(), lambda tensor: tensor.to(rig.device, rig.narrow), (2, 1, 16), [(context, 4)]
        )
        block, offset = divmod(context + 3, BLOCK_TOKENS)
        for part in cache.keys.mT, cache.values:
            part[spans[0].blocks[block], :, offset] = torch.nan
        out = attend(qkv, cache, lay_out(spans, rig.device, Triton()), None, Triton())
        assert out.isfinite().all(dim=1).tolist() == [True, True, True, False]


def check_rotary_embedding_and_the_write_to_the_cache(rig):
    for shape, has_norms in [((8, 2, 128), True), ((3, 3, 80), False), ((2, 1, 6), True)]:

        def run(kernels, put, shape=shape, has_norms=has_norms):
            (qkv, cache, spans), dim = paged(kernels, put, shape, [(0, 1), (14, 4), (260, 1)]), shape[2]
            turns = torch.randn(len(qkv), dim // 2)
            norms = (put(torch.randn(dim)), put(torch.randn(dim))) if has_norms else None
            layout = lay_out(spans, qkv.device, kernels)
            rotate_and_store(qkv, cache, layout, (put(turns.cos()), put(turns.sin())), norms, 0.1, kernels)
            return [each.reshape(-1, dim) for each in (qkv, cache.keys.mT, cache.values)]

        compare(rig, run)


def check_norm_and_gate(rig):
    for size in (7, 2560):

        def run(kernels, put, size=size):
            gated = linear([put(torch.randn(size, 8)) for _ in range(2)], None, kernels, gated=True)
            normed = rms_norm(put(torch.randn(3, size) * 300), put(torch.randn(size)), 1e4, kernels)
            return [normed, gated(put(torch.randn(3, 8)))]

        compare(rig, run)


def check_experts_however_the_rows_choose(rig):
    even, crowded = (
        torch.rand(num_rows, 5).add(torch.tensor(bias)).topk(2).indices
        for num_rows, bias in [(3, [0.0] * 5), (70, [-9.0, 9, 0, 0, -9])]
    )
    for chosen in even, even[:1], crowded[:20], crowded:

        def run(kernels, put, chosen=chosen):
            weights = [[put(torch.randn(shape) / 8) for shape in [(72, 80), (72, 80), (80, 72)]] for _ in range(5)]
            x = put(torch.randn(len(chosen), 80))
            return [expert_mlps(weights, 5, kernels)(x, chosen.to(x.device)).flatten(0, 1)]

        compare(rig, run)


def check_picks_have_the_same_noise_as_on_the_cpu(rig):
    seeds = [None, 0, -1, 2**63 - 1, -(2**63), 12345] * (1 if rig.is_rehearsal else 50)
    for vocab in (1, 37, 9000 if rig.is_rehearsal else 151_936):
        logits = (torch.randn(len(seeds), vocab + 3) * 2).to(rig.narrow)
        got = pick(logits.to(rig.device)[:, :vocab], seeds, range(len(seeds)), Triton())
        expected = pick(logits.double()[:, :vocab], seeds, range(len(seeds)), None)
        assert got[0] == expected[0]
        torch.testing.assert_close(got[1], expected[1], rtol=1e-4, atol=0)
    released = pick(torch.zeros(4, 50000, device=rig.device), [0, 0, 1, -1], [0, 1, 0, 9], Triton())[0]
    assert released == [38939, 38772, 8906, 5065]


def check_picks_among_ties_and_logits_that_are_not_finite(rig):
    logits = torch.zeros(6, 9000)
    logits[0], logits[1], logits[2, -1], logits[3, 5] = torch.nan, -torch.inf, torch.nan, torch.inf
    logits[4, :-1] = -torch.inf
    logits[5, [8500, 4200, 4100]] = 1
    for seed in (None, 1):
        picks, confidences = pick(logits.to(rig.device), [seed] * 5 + [None], range(6), Triton())
        assert (picks, confidences[:5]) == ([NO_PICK] * 4 + [8999, 4100], [0, 0, 0, 0, 1])

    masked = torch.tensor([[-torch.inf, 0.0], [0.0, -torch.inf]], device=rig.device)
    for offset in (0, 0xD5F9EFC4):  # the keys that give token 0 a hash of all zeros, and of all ones
        picks, confidences = cuda.accept(masked, [(1, 0, offset)] * 2, [[], []])
        assert (picks.tolist(), confidences.tolist()) == ([1, 0], [1, 1])


def check_a_draft_is_accepted_up_to_its_first_mismatch(rig):
    logits = torch.eye(37)[:12] * 99  # row i picks token i
    logits[10] = torch.nan
    drafts = [[], [1, 2], [4, 0, 6, 7], [9, 10]]
    expected = [0, 1, 2, 3, 4, 5, REJECTED, REJECTED, REJECTED, 9, NO_PICK, REJECTED]
    for each, kernels in [(logits.to(rig.device), Triton()), (logits, None)]:
        assert accept(each, [7] * 12, range(12), drafts, kernels).tolist() == expected
