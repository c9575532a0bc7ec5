"""The selector over many steps, on a simulated lane."""

import logging
from dataclasses import dataclass

import numpy as np
import pytest

from draftline.costs.folder import TableFolder
from draftline.costs.predict import DraftCosts, VerifyCosts
from draftline.costs.table import dump_tables, write_tables
from draftline.drafter.stop_rule import Stopper
from draftline.errors import DraftlineError
from draftline.selector import service
from draftline.selector.calibration import Calibration, History, logit
from draftline.selector.policy import Policy
from draftline_proto.v1.drafter_pb2 import DrafterSpec, Drafts
from draftline_proto.v1.selector_pb2 import ConfigureRequest, SelectRequest, StepTiming
from draftline_proto.v1.verifier_pb2 import VerifierInfo
from tests.support import tables

RIGHT, WRONG = 1, 2  # the target's text is all RIGHT


@dataclass
class Totals:
    tokens: int = 0
    ms: float = 0
    proposals: int = 0
    kept: np.ndarray = 0


class SimulatedLane:
    def __init__(
        self, policy, table, count=1, *, draft_table=None, truth=None, folder=None, length=32, is_varied=False
    ):
        self.is_varied = is_varied  # whether some slots are easy and others hard, as in real text
        draft_table = draft_table or tables.draft_table(8)
        identity = tables.IDENTITY.model_dump()
        self.selector = service.SelectorService(Policy.parse(policy), folder)
        self.selector.configure(
            ConfigureRequest(
                verifier=VerifierInfo(identity=identity, cost_table_json=dump_tables([table])),
                drafters=[
                    DrafterSpec(name="d", identity=identity, max_depth=32, cost_table_json=dump_tables([draft_table]))
                ],
            )
        )
        self.verify_costs, self.draft_costs = VerifyCosts(truth or table), DraftCosts(draft_table)
        self.rng = np.random.default_rng(0)
        self.lengths, self.new = np.full(count, length), np.zeros(count, int)
        self.plans, self.timings, self.released_ids = [], [], []
        self.draft_slowdown, self.transport_ms = 1, 0
        self.first_id = 0

    def replace_requests(self, count, length=32):
        self.released_ids = range(self.first_id, self.first_id + len(self.lengths))
        self.first_id += len(self.lengths)
        self.lengths, self.new, self.plans = np.full(count, length), np.zeros(count, int), []

    def run(self, num_steps, acceptance, confidence=None, num_remaining=1000, num_joining=0):
        count, totals = len(self.lengths), Totals()
        acceptance = np.broadcast_to(acceptance, count)
        for _ in range(num_steps):
            drafts = [self._propose(plan, acceptance, confidence) for plan in self.plans]
            request = SelectRequest(
                released_ids=self.released_ids,
                sequence_ids=range(self.first_id, self.first_id + count),
                lengths=self.lengths.tolist(),
                num_remaining=[num_remaining] * count,
                num_new_tokens=self.new.tolist(),
                new_token_ids=[RIGHT] * self.new.sum(),
                num_decoding=count,
                drafts=[message for message, _ in drafts],
                timings=self.timings,
                num_joining=num_joining,
            )
            response = self.selector.select(request)
            kept = np.array(response.num_kept)
            self.new = 1 + np.minimum(kept, drafts[0][1] if drafts else 0)
            self.lengths += self.new
            verify_ms = self.verify_costs.even_ms(count, count + kept.sum(), 32)
            self.plans = response.plans
            self.timings = [
                StepTiming(num_sequences=count, num_rows=count + kept.sum(), context=32, verify_ms=verify_ms)
            ]
            totals.tokens += self.new.sum()
            totals.ms += verify_ms + sum(message.round_trip_ms for message, _ in drafts)
            totals.proposals += len(drafts)
            totals.kept = totals.kept + kept / num_steps
        return totals

    def _propose(self, plan, acceptance, confidence):
        message, num_right = Drafts(drafter="d", sequence_ids=plan.sequence_ids), np.zeros(len(self.lengths), int)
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


def throughput(policy, table, count, acceptance, confidence=None, **options):
    totals = SimulatedLane(policy, table, count, **options).run(600, acceptance, confidence)
    return totals.tokens / totals.ms


@pytest.mark.parametrize(("policy", "depth"), [("off", 0), ("fixed:3", 3), ("tile", 15), ("dcut", 8)])
def test_each_baseline_keeps_its_depth(policy, depth):
    lane = SimulatedLane(policy, tables.staircase(128), 8)
    lane.run(1, 0.9)
    assert lane.run(1, 0.9).kept.tolist() == [depth] * 8


@pytest.mark.parametrize("count", [1, 4, 32])
@pytest.mark.parametrize("is_varied", [True, False])
def test_adaptive_keeps_up_with_the_best_fixed_depth_at_every_load(count, is_varied):
    policies = ("adaptive", "off", "fixed:1", "fixed:3", "fixed:6")
    adaptive, *rivals = (throughput(policy, tables.knee(16), count, 0.75, is_varied=is_varied) for policy in policies)
    # Where all slots are alike there is nothing to choose between, and learning is pure cost.
    assert adaptive >= (0.98 if is_varied else 0.94) * max(rivals)


def test_a_confidently_wrong_drafter_costs_under_three_percent():
    adaptive, off = (throughput(policy, tables.knee(16), 1, 0.0, 0.99) for policy in ("adaptive", "off"))
    assert adaptive >= 0.97 * off


def test_drafting_stops_when_it_does_not_pay_and_comes_back_when_traffic_changes():
    lane = SimulatedLane("adaptive", tables.knee(16))
    lane.run(100, 0.0, 0.9)
    assert lane.run(200, 0.0, 0.9).proposals <= 10
    lane.run(300, 0.9)
    assert lane.run(100, 0.9).tokens > 400


def test_each_request_gets_depth_by_its_own_history_though_their_confidences_are_alike():
    lane = SimulatedLane("adaptive", tables.knee(8), 2)
    lane.run(60, [0.95, 0.1], 0.7)
    predictable, unpredictable = lane.run(60, [0.95, 0.1], 0.7).kept
    assert predictable > 4 and unpredictable < 1


@pytest.mark.parametrize(("num_remaining", "is_drafted"), [(8, False), (250, True)])
def test_a_drafter_reads_a_long_prompt_only_if_the_tokens_to_come_repay_it(num_remaining, is_drafted):
    draft_table = tables.draft_table(8, catch_up_ms_per_token=1)
    lane = SimulatedLane("adaptive", tables.knee(16), draft_table=draft_table, length=3000)
    assert bool(lane.run(3, 0.8, num_remaining=num_remaining).proposals) == is_drafted


def test_answers_that_end_long_before_max_tokens_stop_the_drafter_from_reading_their_prompts():
    draft_table = tables.draft_table(8, catch_up_ms_per_token=1)
    lane, proposals = SimulatedLane("adaptive", tables.knee(16), draft_table=draft_table, length=1000), []
    for _ in range(6):
        proposals.append(lane.run(3, 0.8, num_remaining=250).proposals)
        lane.replace_requests(1, length=1000)
    assert proposals == [2, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("num_joining", "is_drafted"), [(0, True), (30, False)])
def test_the_first_of_a_burst_are_not_drafted_as_if_they_were_alone(num_joining, is_drafted):
    draft_table = tables.draft_table(8, catch_up_ms_per_token=1)
    lane = SimulatedLane("adaptive", tables.knee(8), 2, draft_table=draft_table, length=100)
    assert bool(lane.run(3, 0.8, num_joining=num_joining).proposals) == is_drafted


def test_a_round_trip_seen_with_one_request_is_not_multiplied_for_many():
    lane = SimulatedLane("adaptive", tables.staircase(256), draft_table=tables.draft_table(0.01))
    lane.transport_ms = 0.6
    lane.run(100, 0.6)
    lane.replace_requests(64)
    assert lane.run(20, 0.6).tokens > 1.8 * 64 * 20


def test_a_drafter_that_was_slow_for_a_while_is_used_again():
    lane = SimulatedLane("adaptive", tables.knee(16), draft_table=tables.draft_table(8, catch_up_ms_per_token=1))
    lane.draft_slowdown = 20
    lane.run(60, 0.75)
    lane.draft_slowdown = 1
    lane.run(200, 0.75)
    assert lane.run(100, 0.75).tokens > 250


def test_a_table_with_the_wrong_scale_and_a_bad_cell_is_corrected_from_measured_times():
    def rate(table):
        lane = SimulatedLane("adaptive", table, 4, truth=tables.knee(16))
        lane.run(1500, 0.8)
        totals = lane.run(500, 0.8)
        return totals.tokens / totals.ms

    wrong = tables.verify_table(lambda rows: 30 * max(1, rows / 16) * (1.8 if rows == 16 else 1))
    assert rate(wrong) >= 0.95 * rate(tables.knee(16))


def test_calibration_learns_what_confidences_are_worth_from_drafts_that_were_never_verified():
    rng, calibration, fits = np.random.default_rng(0), Calibration(), []
    for _ in range(600):
        histories = [History() for _ in range(16)]
        claimed = logit(rng.uniform(0.05, 0.99, 16))
        is_right = rng.random(16) < 1 / (1 + np.exp(1 - 0.5 * claimed))
        for history, value, right in zip(histories, claimed, is_right, strict=True):
            history.pending.append(([RIGHT if right else WRONG], [value]))
        calibration.learn(histories, [[RIGHT]] * 16)
        fits.append((calibration.scale, calibration.bias))
    assert np.mean(fits[50:], axis=0) == pytest.approx((0.5, -1), abs=0.1)


def test_a_draft_is_labelled_as_tokens_arrive_up_to_its_first_mismatch():
    history = History(pending=[([1, 2, 3, 4], [0.1, 0.2, 0.3, 0.4])])
    assert history.label([1]) == [(0.1, True)]
    assert history.label([2, 9, 4]) == [(0.2, True), (0.3, False)]
    assert history.pending == []


def test_a_supplied_table_is_used_reloaded_and_kept_when_its_file_breaks(tmp_path, monkeypatch, caplog):
    def depth():
        lane.run(1, 0.9)
        return lane.run(1, 0.9).kept[0]

    monkeypatch.setattr(service, "_REFRESH_S", -1)
    path = tmp_path / "gpu.json"
    write_tables(path, [tables.staircase(16, identity=tables.IDENTITY.model_copy(update={"model": "a copy"}))])
    lane = SimulatedLane("tile", tables.staircase(4), folder=TableFolder(tmp_path))
    assert depth() == 15
    write_tables(path, [tables.staircase(8)])
    assert depth() == 7
    path.write_text("{")
    assert depth() == 7 and "is broken" in caplog.text
    path.unlink()
    assert depth() == 3


def test_a_table_for_other_hardware_is_not_used_and_the_log_says_why(tmp_path, caplog):
    write_tables(
        tmp_path / "t.json", [tables.staircase(16, identity=tables.IDENTITY.model_copy(update={"threads": 9}))]
    )
    with caplog.at_level(logging.WARNING):
        lane = SimulatedLane("tile", tables.staircase(4), folder=TableFolder(tmp_path))
    lane.run(1, 0.9)
    assert lane.run(1, 0.9).kept[0] == 3 and "differs in threads" in caplog.text


def test_a_selector_that_does_not_know_the_lane_says_so():
    with pytest.raises(DraftlineError) as raised:
        SimulatedLane("off", tables.knee(4)).selector.select(SelectRequest(lane_id=5))
    assert raised.value.code == "FAILED_PRECONDITION"
