"""A wrong drafter still gives the right text, so these compare its logits with those of its makers' code."""

import random

import pytest
import torch

from draftline.drafter import slots
from draftline.drafter.attached import dflash
from draftline.packed import split
from draftline.runtime import sampling
from tests.services.drafter.attached.conftest import CASES
from tests.services.drafter.attached.rig import Rig
from tests.services.verifier.test_conformance import LONG

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # in speculators


@pytest.fixture
def seen_logits(monkeypatch):
    """The rows that drafters sample from, by sequence."""
    seen = {}

    def sample(logits, owners, variant):
        for (sequence, _), rows in zip(owners, logits.split([count for _, count in owners]), strict=True):
            seen.setdefault(sequence.start.sequence_id, []).extend(rows.double())
        return sampling.sample(logits, owners, variant)

    for module in slots, dflash:
        monkeypatch.setattr(module, "sample", sample)
    return seen


@pytest.mark.parametrize("dtype", ["float64", "auto"])  # the torch references, and the C kernels
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_batch_gets_the_makers_logits_over_rounds_with_rejections(made, seen_logits, case, dtype):
    maker, rng, ids = made(case), random.Random(0), (1, 2, 3)
    rig = Rig(maker.target, maker.spec, dtype=dtype)
    for id_, prompt in zip(ids, ([5], LONG[:13], LONG[::-1]), strict=True):
        rig.add(id_, prompt)
    rig.verify(*ids)
    for depths in [4, 4, 4], [1, 4, 2], [3, 2, 4], [4, 1, 3]:
        seen_logits.clear()
        proposed = rig.propose(*ids, depths=depths)
        assert proposed.depths == depths
        rejected = []
        drafts, confidences = split(proposed.token_ids, depths), split(proposed.confidences, depths)
        for id_, draft, own_confidences in zip(ids, drafts, confidences, strict=True):
            expected = maker.draft_logits(rig.texts[id_], draft).double()
            torch.testing.assert_close(torch.stack(seen_logits[id_]), expected, atol=1e-3, rtol=0)
            assert draft == expected.argmax(dim=1).tolist()
            assert own_confidences == pytest.approx(expected.softmax(dim=1).amax(dim=1).tolist(), abs=1e-3)
            # An untrained drafter is seldom right, so some of its slots are simply declared to be the text.
            num_accepted = rng.randint(0, len(draft))
            rig.texts[id_] += draft[:num_accepted]
            rejected.append(draft[num_accepted:])
        rig.verify(*ids, drafts=rejected)
