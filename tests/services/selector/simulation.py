"""A lane on a simulated clock, around the real selector."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from draftline.costs.predict import DraftCosts, VerifyCosts
from draftline.costs.table import dump_tables
from draftline.drafter.stop_rule import Stopper
from draftline.selector.policy import Policy
from draftline.selector.service import SelectorService
from draftline_proto.v1.drafter_pb2 import DrafterSpec, Drafts
from draftline_proto.v1.selector_pb2 import ConfigureRequest, PlanRequest, ReportRequest, SelectRequest, StepTiming
from draftline_proto.v1.verifier_pb2 import VerifierInfo
from tests.support import tables

RIGHT, WRONG = 1, 2  # the target's text is all RIGHT


@dataclass
class Totals:
    tokens: int = 0
    ms: float = 0
    proposals: int = 0
    selections: int = 0
    kept: np.ndarray = 0
    drafted: Counter = field(default_factory=Counter)  # steps, by drafter and sequence


class SimulatedLane:
    def __init__(
        self,
        policy,
        table,
        count=1,
        *,
        draft_table=None,
        truth=None,
        length=32,
        is_varied=False,
        drafters="d",
        hardware="shared",
        limits=None,
        **options,
    ):
        self.is_varied = is_varied  # whether some slots are easy and others hard, as in real text
        draft_table = draft_table or tables.draft_table(8)
        identity = tables.IDENTITY.model_dump()
        spec = {"identity": identity, "max_depth": 32, "cost_table_json": dump_tables([draft_table])}
        self.selector = SelectorService(Policy.parse(policy), **options)
        self.workers = ConfigureRequest(
            verifier=VerifierInfo(
                identity=identity, cost_table_json=dump_tables([table]), hardware_id="shared", limits=limits
            ),
            drafters=[DrafterSpec(name=name, hardware_id=hardware, **spec) for name in drafters],
        )
        self.selector.configure(self.workers)
        self.verify_costs, self.draft_costs = VerifyCosts(truth or table), DraftCosts(draft_table)
        self.rng = np.random.default_rng(0)
        self.lengths, self.new = np.full(count, length), np.zeros(count, int)
        self.plans, self.timings, self.released_ids = [], [], []
        self.draft_slowdown, self.transport_ms = 1, 0
        self.first_id = 0

    def status(self):
        return self.selector.report(ReportRequest())

    def replace_requests(self, count, length=32):
        self.released_ids = range(self.first_id, self.first_id + len(self.lengths))
        self.first_id += len(self.lengths)
        self.lengths, self.new, self.plans = np.full(count, length), np.zeros(count, int), []

    def run(self, num_steps, acceptance, confidence=None, num_remaining=1000, **plan_fields):
        """`acceptance` is for all sequences or for each, and may be a dict by drafter."""
        count, totals = len(self.lengths), Totals()
        for _ in range(num_steps):
            batch = {"sequence_ids": range(self.first_id, self.first_id + count), "lengths": self.lengths.tolist()}
            proposed = [self._propose(plan, acceptance, confidence) for plan in self.plans]
            drafts, kept, num_right = [message for message, _ in proposed], np.zeros(count, int), 0
            asking, unasked = SelectRequest(drafts=drafts, **batch), None
            if len(drafts) == 1 and count + len(drafts[0].token_ids) <= self.advice.num_free_rows:
                kept[np.array(drafts[0].sequence_ids) - self.first_id] = drafts[0].depths
                unasked, num_right = asking, proposed[0][1]
            elif drafts:
                totals.selections += 1
                selected = self.selector.select(asking)
                kept = np.array(selected.num_kept)
                num_right = np.array([right for _, right in proposed])[selected.draft_indices, range(count)]
            self.advice = self.selector.plan(
                PlanRequest(
                    released_ids=self.released_ids,
                    num_remaining=[num_remaining] * count,
                    num_new_tokens=self.new.tolist(),
                    new_token_ids=[RIGHT] * self.new.sum(),
                    timings=self.timings,
                    unasked=unasked,
                    **batch | plan_fields,
                )
            )
            self.plans, self.new = self.advice.plans, 1 + np.minimum(kept, num_right)
            self.lengths += self.new
            verify_ms = self.verify_costs.even_ms(count, count + kept.sum(), 32)
            step_ms = verify_ms + sum(message.round_trip_ms for message in drafts)
            shape = {"num_sequences": count, "num_rows": count + kept.sum(), "context": 32}
            self.timings = [StepTiming(verify_ms=verify_ms, step_ms=step_ms, num_emitted=self.new.sum(), **shape)]
            totals.tokens += self.new.sum()
            totals.ms += step_ms
            totals.proposals += len(drafts)
            totals.kept = totals.kept + kept / num_steps
            totals.drafted.update((message.drafter, id_) for message in drafts for id_ in message.sequence_ids)
        return totals

    def _propose(self, plan, acceptance, confidence):
        message, num_right = (
            Drafts(drafter=plan.drafter, sequence_ids=plan.sequence_ids),
            np.zeros(len(self.lengths), int),
        )
        acceptance = acceptance[plan.drafter] if isinstance(acceptance, dict) else acceptance
        acceptance = np.broadcast_to(acceptance, len(self.lengths))
        indices = np.array(plan.sequence_ids) - self.first_id
        mean = np.repeat(acceptance[indices, None], 32, axis=1)
        chances = self.rng.beta(mean, 1 - mean) if self.is_varied else mean
        claimed = np.full_like(mean, confidence) if confidence else chances
        depths = drafted_depths(plan, claimed)
        for place, (index, depth) in enumerate(zip(indices, depths, strict=True)):
            is_right = self.rng.random(depth) < chances[place, :depth]
            num_right[index] = is_right.cumprod().sum()
            message.token_ids.extend(np.where(is_right, RIGHT, WRONG).tolist())
            message.confidences.extend(claimed[place, :depth].tolist())
            message.depths.append(depth)
            message.lengths.append(self.lengths[index])
            message.num_behind.append(0)
        table_ms = float(self.draft_costs.ms(len(plan.sequence_ids), max(message.depths)))
        message.propose_ms = table_ms * self.draft_slowdown
        message.round_trip_ms = message.propose_ms + self.transport_ms
        return message, num_right


def drafted_depths(plan, confidences):
    if not plan.HasField("stop_rule"):
        return plan.max_depths
    stopper, depths = Stopper(plan.stop_rule), [0] * len(plan.max_depths)
    running = range(len(depths))
    while running:
        for place in running:
            stopper.add_slot(place, confidences[place, depths[place]])
            depths[place] += 1
        running = stopper.go_on([place for place in running if depths[place] < plan.max_depths[place]])
    return depths
