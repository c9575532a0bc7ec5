"""What `adaptive` asks the drafters for in the next step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from draftline.costs.predict import Floats, Ints
from draftline.selector.budget import Ranking, running_total
from draftline.selector.costs import Average, LiveDraftCosts, Step
from draftline_proto.v1.drafter_pb2 import StopRule

MAX_DEPTH = 16
PROBE_SHARE = 0.005  # of the lane's time goes to each drafter that seems not to pay, in case traffic has changed
_FIRST_PROBES_MS = 50.0
_PROBE_STEPS, _PROBE_DEPTH = 4, 2  # several steps in a row, since most of a probe's cost is catching up
_START_GAIN = 1.03  # to begin drafting takes a clear gain; to go on takes any


@dataclass(frozen=True)
class Outlook:
    """What one drafter can be expected to do for each sequence."""

    costs: LiveDraftCosts
    acceptance: Floats
    coverage: float
    max_depths: Ints
    num_behind: Ints
    horizons: Floats  # the tokens that each is expected still to produce

    @property
    def catch_up_ms(self) -> Floats:
        return np.asarray(self.num_behind * self.costs.table.catch_up_ms_per_token)


@dataclass(frozen=True)
class Plan:
    max_depths: Ints  # [sequences]
    gain: float = 1.0  # expected throughput, over that without this drafter
    stop_rule: StopRule | None = None  # without its calibration

    def loosened(self) -> "Plan":
        """Drafts deeper than seems to pay, so that there are slots for trying a larger budget."""
        rule = self.stop_rule
        if rule is None:
            return self
        return replace(
            self, stop_rule=StopRule(min_survival=rule.min_survival / 2, min_total_excess=rule.min_total_excess / 2)
        )


def best_plan(outlook: Outlook, step: Step, max_slowdown: float) -> Plan:
    """Ranks the slots that drafting is expected to give, as if they were there, and pays for the best budget."""
    count, costs = len(step.lengths), outlook.costs
    acceptance = np.clip(outlook.acceptance, 1e-3, 0.99)
    # Catching up is paid once, and repaid over the steps still to come.
    num_steps = outlook.horizons * np.maximum(1 - acceptance, 0.25)
    repayment_ms = outlook.catch_up_ms / np.maximum(num_steps, 1)
    off_ms = float(step.ms_by_budget(0)[0])
    survivals = acceptance[:, None] ** np.arange(1, MAX_DEPTH + 1)
    ranking = Ranking.of(survivals - (repayment_ms * count / off_ms)[:, None], outlook.max_depths)
    if not len(ranking):
        return Plan(outlook.max_depths)

    slot_survivals = survivals[ranking.sequences, ranking.depths - 1]
    is_first = ranking.depths == 1
    num_drafted, deepest = np.cumsum(is_first), np.maximum.accumulate(ranking.depths)
    budgets = np.arange(len(ranking) + 1)
    by_budget = step.ms_by_budget(len(ranking) + count)
    attention_ms = running_total(step.attention_ms(ranking.sequences, ranking.depths))
    verify_ms = by_budget[np.ceil(budgets * outlook.coverage).astype(int)] + attention_ms * outlook.coverage
    step_ms = verify_ms + np.append(0, costs.ms(num_drafted, deepest))
    worth = count + outlook.coverage * running_total(slot_survivals)
    rates = worth / (step_ms + running_total(is_first * repayment_ms[ranking.sequences]))
    budget = int((rates * (step_ms <= max_slowdown * off_ms)).argmax())
    if budget == 0:
        return Plan(np.zeros_like(outlook.max_depths))

    drafted, is_drafted = int(num_drafted[budget - 1]), ranking.kept(budget) > 0
    affordable = costs.ms(drafted, np.arange(1, MAX_DEPTH + 1)) + verify_ms[budget] <= max_slowdown * off_ms

    # How deep each draft really goes is left to its confidences: one more slot has to be worth the
    # tokens that its time would give otherwise.
    alone_ms, together_ms = (float(costs.ms(n, 5) - costs.ms(n, 1)) / 4 for n in (1, drafted))
    each_ms = (together_ms - alone_ms) / max(drafted - 1, 1)
    # Rows within the budget can be free while those past it are dear, as at the edge of a tile.
    within_ms = (by_budget[budget] - by_budget[max(budget - drafted, 0)]) / drafted
    past_ms = (by_budget[budget + drafted] - by_budget[budget]) / drafted
    rate, next_acceptance = rates[budget], acceptance[is_drafted].mean()
    rule = StopRule(
        min_survival=rate * (within_ms + each_ms / next_acceptance),
        max_survival=rate * (past_ms + each_ms / next_acceptance),
        budget=budget,
        min_total_excess=rate * max(alone_ms - each_ms, 0) / next_acceptance,
    )
    return Plan(np.minimum(outlook.max_depths, affordable.sum()) * is_drafted, float(rate / rates[0]), rule)


class Planner:
    """Drafters that cost next to nothing always run. Of the others the best runs, and the rest are probed."""

    def __init__(self, num_drafters: int, max_slowdown: float) -> None:
        self._max_slowdown = max_slowdown
        self._probe_ms = [_FIRST_PROBES_MS] * num_drafters  # what each may spend
        self._probe_steps_left = [0] * num_drafters
        self._chosen: int | None = None

    def earn(self, elapsed_ms: float) -> None:
        for index in range(len(self._probe_ms)):
            if index != self._chosen:
                self._probe_ms[index] += PROBE_SHARE * elapsed_ms

    def plan(self, outlooks: Sequence[Outlook], step: Step) -> dict[int, Plan]:
        """By drafter. One that is left out isn't called."""
        off_ms = step.ms_by_budget(0)[0]
        plans, paying = {}, {}
        for index, outlook in enumerate(outlooks):
            if outlook.costs.ms(len(step.lengths), MAX_DEPTH) <= PROBE_SHARE * off_ms:
                plans[index] = Plan(outlook.max_depths)
            else:
                plan = best_plan(outlook, step, self._max_slowdown)
                advantage = plan.gain / (1 if index == self._chosen else _START_GAIN)
                if advantage > 1:
                    paying[index] = advantage, plan
        self._chosen = max(paying, key=lambda index: paying[index][0], default=None)
        if self._chosen is not None:
            plans[self._chosen] = paying[self._chosen][1]
        for index, outlook in enumerate(outlooks):
            if index not in plans and (probe := self._probe(index, outlook)):
                plans[index] = probe
        return plans

    def _probe(self, index: int, outlook: Outlook) -> Plan | None:
        """A shallow draft for the sequence that the drafter is least behind on, once that can be afforded."""
        catch_up_ms = np.where(outlook.max_depths > 0, outlook.catch_up_ms, np.inf)
        cheapest, step_ms = int(catch_up_ms.argmin()), float(outlook.costs.ms(1, _PROBE_DEPTH))
        num_steps = self._probe_steps_left[index] or _PROBE_STEPS
        # A probe that is under way may borrow a step's worth, for the few tokens that each step adds.
        slack_ms = step_ms * bool(self._probe_steps_left[index])
        if catch_up_ms[cheapest] + num_steps * step_ms > self._probe_ms[index] + slack_ms:
            self._probe_steps_left[index] = 0
            return None
        self._probe_ms[index] -= float(catch_up_ms[cheapest]) + step_ms
        self._probe_steps_left[index] = num_steps - 1
        return Plan(np.minimum(outlook.max_depths, _PROBE_DEPTH) * (np.arange(len(catch_up_ms)) == cheapest))


class Horizon:
    """How many more tokens a sequence can be counted on for. max_tokens is only a limit, and often far off."""

    def __init__(self) -> None:
        self._usual = Average(0.1, first_guess=256)
        self._produced: dict[int, int] = {}

    def count(self, sequence_ids: Iterable[int], num_new_tokens: Iterable[int], released_ids: Iterable[int]) -> None:
        for sequence_id, count in zip(sequence_ids, num_new_tokens, strict=True):
            self._produced[sequence_id] = self._produced.get(sequence_id, 0) + count
        for sequence_id in released_ids:
            if sequence_id in self._produced:
                self._usual.move_by(self._produced.pop(sequence_id) + 1 - self._usual.value, limit=1024)

    def expect(self, sequence_ids: Sequence[int], num_remaining: Ints) -> Floats:
        """One that has outlasted the usual answer is expected to last as long again."""
        produced = [self._produced[sequence_id] for sequence_id in sequence_ids]
        return np.asarray(np.minimum(num_remaining, np.maximum(produced, self._usual.value)))

    def forget_sequences(self) -> None:
        self._produced.clear()
