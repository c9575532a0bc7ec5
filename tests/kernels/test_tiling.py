import random

import pytest
import torch

from draftline_kernels.choice import Triton
from draftline_kernels.paging import BLOCK_TOKENS, Span
from draftline_kernels.tiling import MAX_PARTIALS, MAX_SPLITS, TILE_ROWS, lay_out

CPU = torch.device("cpu")


def random_spans(rng):
    longest = rng.choice([1, 130, 3000, 100_000])
    extents = [(rng.randrange(longest), rng.choice([1, 1, 5, 16, 17, 70])) for _ in range(rng.choice([1, 2, 9, 70]))]
    return [
        Span(start, num_rows, range(index, index + (start + num_rows) // BLOCK_TOKENS + 1))
        for index, (start, num_rows) in enumerate(extents)
    ]


@pytest.mark.parametrize("seed", range(30))
def test_the_pieces_cover_every_row_and_stay_within_the_kernels_buffers(seed):
    spans = random_spans(random.Random(seed))
    tiled, table = (lay_out(spans, CPU, kernels) for kernels in (Triton(), None))
    assert tiled.positions.tolist() == table.positions.tolist() and tiled.places.tolist() == table.places.tolist()

    splits, partials = tiled.splits.tolist(), tiled.partials.tolist()
    by_row, written = [[] for _ in splits], []
    for num_rows, first_row, *_, num_splits, split, partial, _, _ in tiled.pieces.tolist():
        for offset, row in enumerate(range(first_row, first_row + num_rows)):
            by_row[row].append(split)
            if num_splits > 1:
                written.append(partial * TILE_ROWS + offset)
                assert written[-1] == partials[row] + split * TILE_ROWS  # where the join reads it
    assert by_row == [list(range(count)) for count in splits] and max(splits) <= MAX_SPLITS
    assert len(set(written)) == len(written) and max(written, default=0) < MAX_PARTIALS * TILE_ROWS


def test_a_drafts_rows_share_a_tile_and_only_a_long_context_is_split():
    layout = lay_out([Span(20, 16, range(3)), Span(1000, 1, range(63))], CPU, Triton())
    assert [rows for rows in layout.pieces[:, 0].tolist() if rows] == [16] + [1] * 8


def test_rows_outside_their_blocks_are_refused():
    with pytest.raises(ValueError, match="outside its blocks"):
        lay_out([Span(BLOCK_TOKENS, 1, [0])], CPU, Triton())
