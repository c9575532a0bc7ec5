import time

import numpy as np

from draftline.costs.folder import TableFolder
from draftline.costs.predict import Ints
from draftline.costs.table import DraftTable, VerifyTable
from draftline.errors import DraftlineError
from draftline.packed import check_one_each, split
from draftline.selector.budget import DCUT_DEPTH, adaptive_budget, dcut_budget, tile_depth
from draftline.selector.costs import LiveDraftCosts, LiveVerifyCosts, Step
from draftline.selector.drafter_record import DrafterRecord
from draftline.selector.planning import Horizon, Plan, Planner
from draftline.selector.policy import DEFAULT_MAX_STEP_SLOWDOWN, Policy
from draftline.selector.tables import find_table
from draftline_proto.v1.selector_pb2 import ConfigureRequest, ConfigureResponse, SelectRequest, SelectResponse

_IDLE_STEPS = 8
_EXPLORE_EVERY = 64  # steps. A neighbouring budget is then tried, so that a bad cell of the table can't hide.
_NUDGES = (1, 2, -1, 4)
_REFRESH_S = 2.0


class SelectorService:
    def __init__(
        self,
        policy: Policy,
        folder: TableFolder | None = None,
        max_slowdown: float = DEFAULT_MAX_STEP_SLOWDOWN,
    ) -> None:
        self._policy = policy
        self._folder = folder
        self._max_slowdown = max_slowdown
        self._lane: _LaneSelector | None = None
        self._refreshed_at = time.monotonic()

    def configure(self, request: ConfigureRequest) -> ConfigureResponse:
        if self._lane and self._lane.workers == request:
            self._lane.forget_sequences()  # and no more: one late call shouldn't cost all that was learnt
        else:
            self._lane = _LaneSelector(request, self._policy, self._folder, self._max_slowdown)
        return ConfigureResponse(policy=str(self._policy))

    def select(self, request: SelectRequest) -> SelectResponse:
        if self._lane is None or self._lane.workers.lane_id != request.lane_id:
            raise DraftlineError("This selector doesn't know the lane. Call Configure.", "FAILED_PRECONDITION")
        if self._folder and time.monotonic() - self._refreshed_at > _REFRESH_S:
            self._refreshed_at = time.monotonic()
            if self._folder.refresh():
                self._lane.reload_tables(self._folder)
        return self._lane.select(request)


class _LaneSelector:
    def __init__(
        self, workers: ConfigureRequest, policy: Policy, folder: TableFolder | None, max_slowdown: float
    ) -> None:
        self.workers = workers
        self._policy = policy
        self._max_slowdown = max_slowdown
        self._costs = LiveVerifyCosts(find_table(VerifyTable, workers.verifier, folder))
        self._drafters = {
            spec.name: DrafterRecord(spec, find_table(DraftTable, spec, folder)) for spec in workers.drafters
        }
        self._planner = Planner(len(self._drafters), max_slowdown)
        self._horizon = Horizon()
        self._num_plans = 0
        self._nudge = 0  # for the next budget

    def forget_sequences(self) -> None:
        self._horizon.forget_sequences()
        for drafter in self._drafters.values():
            drafter.histories.clear()

    def reload_tables(self, folder: TableFolder) -> None:
        if (table := find_table(VerifyTable, self.workers.verifier, folder)) != self._costs.table:
            self._costs = LiveVerifyCosts(table)
        for drafter in self._drafters.values():
            if (draft_table := find_table(DraftTable, drafter.spec, folder)) != drafter.costs.table:
                drafter.costs = LiveDraftCosts(draft_table)

    def select(self, request: SelectRequest) -> SelectResponse:
        ids = list(request.sequence_ids)
        check_one_each(
            ids,
            lengths=request.lengths,
            num_remaining=request.num_remaining,
            num_new_tokens=request.num_new_tokens,
        )
        lengths = np.array(request.lengths, dtype=np.int64)
        self._learn(request, ids)

        response = SelectResponse(num_idle_steps=_IDLE_STEPS)
        if count := request.num_decoding:
            kept, sources = self._keep(
                request, ids[:count], Step(self._costs, lengths[:count], request.num_prompt_rows)
            )
            response.num_kept.extend(kept.tolist())
            response.draft_indices.extend(sources.tolist())
            rows = np.array([count + kept.sum() + request.num_prompt_rows])
            response.predicted_verify_ms = self._costs.ms(count, rows, lengths[:count].mean())[0]
        if ids:
            drafters = list(self._drafters.values())
            for index, plan in self._plan(request, ids, lengths).items():
                if plan.max_depths.any():
                    response.plans.append(drafters[index].to_proto(plan, ids, lengths))
        return response

    def _learn(self, request: SelectRequest, ids: list[int]) -> None:
        for timing in request.timings:
            self._costs.observe(timing)
            self._planner.earn(timing.verify_ms)
        committed = split(request.new_token_ids, request.num_new_tokens)
        self._horizon.count(ids, request.num_new_tokens, request.released_ids)
        called = {drafts.drafter for drafts in request.drafts}
        for name, drafter in self._drafters.items():
            if name not in called:
                drafter.fade(len(request.timings))
            for sequence_id in request.released_ids:
                drafter.histories.pop(sequence_id, None)
            if self._policy.name == "adaptive":
                drafter.calibration.learn([drafter.histories[sequence_id] for sequence_id in ids], committed)

    def _keep(self, request: SelectRequest, ids: list[int], step: Step) -> tuple[Ints, Ints]:
        """For each decoding sequence, how many slots to verify and from which drafts."""
        if not request.drafts:
            return np.zeros(len(ids), np.int64), np.zeros(len(ids), np.int64)
        places = {sequence_id: place for place, sequence_id in enumerate(ids)}
        width = max(max(drafts.depths, default=0) for drafts in request.drafts)
        is_adaptive = self._policy.name == "adaptive"
        offers = [self._drafters[d.drafter].receive(d, places, width, is_adaptive) for d in request.drafts]

        all_survivals, all_depths = (
            np.stack([o.survivals for o in offers]),
            np.stack([o.depths for o in offers]),
        )
        sources = np.where(all_depths > 0, all_survivals.sum(axis=2), -1).argmax(axis=0)
        survivals, depths = all_survivals[sources, range(len(ids))], all_depths[sources, range(len(ids))]
        draft_ms = sum(offer.draft_ms for offer in offers)
        if is_adaptive:
            nudge = self._nudge * (1 + len(ids) // 4)
            depths = adaptive_budget(survivals, depths, step, draft_ms, self._max_slowdown, nudge)
        elif self._policy.name == "dcut":
            depths = dcut_budget(survivals, depths, step, draft_ms)
        else:  # the batch may have grown since the drafts were asked for
            depths = np.minimum(depths, self._even_depth(len(ids)))
        return depths, sources

    def _plan(self, request: SelectRequest, ids: list[int], lengths: Ints) -> dict[int, Plan]:
        drafters, num_remaining = self._drafters.values(), np.array(request.num_remaining, dtype=np.int64)
        if self._policy.name == "adaptive":
            horizons = self._horizon.expect(ids, num_remaining)
            outlooks = [drafter.outlook(ids, lengths, num_remaining, horizons) for drafter in drafters]
            self._num_plans += 1
            turn, phase = divmod(self._num_plans, _EXPLORE_EVERY)
            self._nudge = 0 if phase else _NUDGES[turn % len(_NUDGES)]
            # Those about to join count already, or the first few of a burst would be drafted as if alone.
            step = Step(self._costs, np.resize(lengths, len(ids) + request.num_joining))
            plans = self._planner.plan(outlooks, step)
            return {index: plan.loosened() for index, plan in plans.items()} if self._nudge > 0 else plans
        depth = self._even_depth(len(ids))
        return {
            index: Plan(drafter.max_depths(depth, lengths, num_remaining)) for index, drafter in enumerate(drafters)
        }

    def _even_depth(self, num_sequences: int) -> int:
        """The depth that every policy but `adaptive` gives all sequences alike."""
        if self._policy.name == "tile":
            return tile_depth(num_sequences, self._costs.table)
        return DCUT_DEPTH if self._policy.name == "dcut" else self._policy.depth
