"""All that the selector knows of one drafter."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from draftline.costs.predict import Floats, Ints
from draftline.costs.table import DraftTable
from draftline.packed import check_one_each, split
from draftline.selector.calibration import Calibration, History, logit
from draftline.selector.costs import LiveDraftCosts
from draftline.selector.planning import MAX_DEPTH, Outlook, Plan
from draftline_proto.v1.drafter_pb2 import DrafterSpec, Drafts
from draftline_proto.v1.selector_pb2 import DraftPlan

_FADE = 0.99  # per step


@dataclass(frozen=True)
class Offer:
    """One drafter's drafts for the decoding sequences."""

    depths: Ints  # [sequences]
    survivals: Floats  # [sequences, width]; 0 past a draft's end
    draft_ms: float  # without catching up, which later steps repay


class DrafterRecord:
    def __init__(self, spec: DrafterSpec, table: DraftTable) -> None:
        self.spec = spec
        self.costs = LiveDraftCosts(table)
        self.calibration = Calibration()
        self.histories: dict[int, History] = defaultdict(History)

    def receive(self, drafts: Drafts, places: dict[int, int], width: int, calibrate: bool) -> Offer:
        """`places` gives each decoding sequence its row in the offer."""
        check_one_each(drafts.sequence_ids, depths=drafts.depths, lengths=drafts.lengths, num_behind=drafts.num_behind)
        histories = [self.histories[sequence_id] for sequence_id in drafts.sequence_ids]
        own_depths = np.array(drafts.depths, dtype=np.int64)
        is_slot = np.arange(width) < own_depths[:, None]
        confidences = np.zeros(is_slot.shape)
        confidences[is_slot] = np.clip(np.nan_to_num(np.array(drafts.confidences)), 0, 1)

        deepest = int(own_depths.max(initial=0))
        self.costs.observe(drafts)
        if calibrate:
            logits = logit(confidences)
            tokens = split(drafts.token_ids, drafts.depths)
            columns = zip(histories, tokens, logits.tolist(), drafts.lengths, drafts.num_behind, strict=True)
            num_asked = 0
            for history, draft, values, length, num_behind in columns:
                history.num_read = length - num_behind
                num_asked += bool(length and not num_behind)
                if draft:
                    history.pending.append((draft, values))
            self.calibration.count_offers(num_asked, int(np.count_nonzero(own_depths)))
            confidences = self.calibration.confidences(logits, histories) * is_slot

        rows = [places[sequence_id] for sequence_id in drafts.sequence_ids]
        depths, survivals = np.zeros(len(places), np.int64), np.zeros((len(places), width))
        depths[rows], survivals[rows] = own_depths, confidences.cumprod(axis=1)
        return Offer(depths, survivals, float(self.costs.ms(len(rows), max(deepest, 1))))

    def fade(self, num_steps: int) -> None:
        """For steps in which it wasn't called: what is known of it grows old."""
        self.costs.fade(_FADE**num_steps)
        self.calibration.fade(_FADE**num_steps)

    def max_depths(self, depth: int, lengths: Ints, num_remaining: Ints) -> Ints:
        """For the next step, by when each sequence is at least one token further. Its last token needs no draft."""
        limits = np.minimum(num_remaining - 2, min(depth, self.spec.max_depth))
        if self.spec.max_model_len:
            limits = np.minimum(limits, self.spec.max_model_len - lengths - 1)
        return np.asarray(np.maximum(limits, 0))

    def outlook(self, sequence_ids: list[int], lengths: Ints, num_remaining: Ints, horizons: Floats) -> Outlook:
        histories = [self.histories[sequence_id] for sequence_id in sequence_ids]
        return Outlook(
            costs=self.costs,
            acceptance=self.calibration.acceptance(histories),
            coverage=self.calibration.coverage,
            max_depths=self.max_depths(MAX_DEPTH, lengths, num_remaining),
            num_behind=lengths - np.array([history.num_read for history in histories]),
            horizons=horizons,
        )

    def to_proto(self, plan: Plan, sequence_ids: list[int], lengths: Ints) -> DraftPlan:
        places = np.flatnonzero(plan.max_depths)
        ids = [sequence_ids[place] for place in places]
        histories = [self.histories[sequence_id] for sequence_id in ids]
        num_behind = lengths[places].sum() - sum(history.num_read for history in histories)
        message = DraftPlan(
            drafter=self.spec.name,
            sequence_ids=ids,
            max_depths=plan.max_depths[places].tolist(),
            predicted_ms=float(self.costs.ms(len(ids), plan.max_depths.max()))
            + float(num_behind * self.costs.table.catch_up_ms_per_token),
        )
        if plan.stop_rule:
            message.stop_rule.CopyFrom(plan.stop_rule)
            message.stop_rule.confidence_scale = self.calibration.scale
            message.stop_rule.confidence_biases.extend(self.calibration.biases(histories).tolist())
        return message
