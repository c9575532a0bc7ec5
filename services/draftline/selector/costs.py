"""Cost tables, corrected online from the times that steps really take."""

import math
from dataclasses import dataclass

import numpy as np

from draftline.costs.predict import DraftCosts, Floats, Ints, VerifyCosts
from draftline.costs.table import DraftTable, VerifyTable
from draftline_proto.v1.drafter_pb2 import Drafts
from draftline_proto.v1.selector_pb2 import StepTiming

_MAX_SURPRISE = 0.7  # in log time: one stalled step must not rewrite the table


class Average:
    """Of all samples at first, and then of the recent ones."""

    def __init__(self, rate: float, first_guess: float = 0.0) -> None:
        self.value = first_guess
        self._rate = rate
        self._count = 0

    def move_by(self, error: float, limit: float) -> None:
        self._count += 1
        self.value += max(self._rate, 1 / self._count) * min(max(error, -limit), limit)


class LiveVerifyCosts:
    """One factor follows the machine as a whole, and one for each measured row count mends a bad cell."""

    def __init__(self, table: VerifyTable) -> None:
        self.table = table
        self._costs = VerifyCosts(table)
        self._log_drift = Average(0.15)
        self._log_cells = np.zeros(len(self._costs.rows))
        self._visits = np.zeros(len(self._costs.rows))
        self._overhead = Average(0.05)

    @property
    def drift(self) -> float:
        """Measured time over the table's."""
        return math.exp(self._log_drift.value)

    @property
    def overhead_ms(self) -> float:
        return self._overhead.value

    def _factors(self, rows: Ints | int) -> Floats:
        return np.asarray(np.exp(self._log_drift.value + np.interp(rows, self._costs.rows, self._log_cells)))

    def ms(self, num_sequences: int, rows: Ints, context: float) -> Floats:
        return self._costs.ms(num_sequences, rows, context) * self._factors(rows)

    def observe(self, timing: StepTiming) -> None:
        if timing.num_prompt_rows or not timing.num_sequences or timing.verify_ms <= 0:
            return  # the table holds no prompt rows, which skip the head
        self._overhead.move_by(timing.overhead_ms - self.overhead_ms, limit=self.overhead_ms + 1)
        table_ms = self._costs.even_ms(timing.num_sequences, timing.num_rows, timing.context)
        error = math.log(timing.verify_ms / (table_ms * float(self._factors(timing.num_rows))))
        before = self._log_drift.value
        self._log_drift.move_by(error, _MAX_SURPRISE)
        left = min(max(error - (self._log_drift.value - before), -_MAX_SURPRISE), _MAX_SURPRISE)
        cells = np.arange(len(self._log_cells))
        shares = np.maximum(0, 1 - np.abs(cells - np.interp(timing.num_rows, self._costs.rows, cells)))
        self._visits += shares
        self._log_cells += shares * left * np.maximum(0.05, 1 / (self._visits + 3))


class LiveDraftCosts:
    """The table times a factor, plus the transport, which the drafter can't time and which doesn't grow with it."""

    def __init__(self, table: DraftTable) -> None:
        self.table = table
        self._costs = DraftCosts(table)
        self._log_drift = Average(0.1)
        self._transport = Average(0.1)

    def ms(self, sequences: Ints | int, depths: Ints | int) -> Floats:
        return self._costs.ms(sequences, depths) * math.exp(self._log_drift.value) + self._transport.value

    def observe(self, drafts: Drafts) -> None:
        transport_ms = max(0.0, drafts.round_trip_ms - drafts.propose_ms)
        self._transport.move_by(transport_ms - self._transport.value, limit=self._transport.value + 1)
        # A call that drafted nothing, or mostly caught up, says little of what drafting costs.
        table_ms = float(self._costs.ms(len(drafts.depths) - drafts.depths[:].count(0), max(drafts.depths, default=0)))
        catch_up_ms = drafts.num_catch_up_tokens * self.table.catch_up_ms_per_token
        if drafts.propose_ms > 0 and catch_up_ms < table_ms:
            error = math.log(drafts.propose_ms / (table_ms + catch_up_ms)) - self._log_drift.value
            self._log_drift.move_by(error, _MAX_SURPRISE)

    def fade(self, share: float) -> None:
        """A drafter that was slow for a moment isn't called, so it would never show that it has recovered."""
        self._log_drift.value *= share
        self._transport.value *= share


@dataclass(frozen=True)
class Step:
    """A step whose budget is still open."""

    costs: LiveVerifyCosts
    lengths: Ints  # [sequences], of those that are decoding
    num_prompt_rows: int = 0

    def ms_by_budget(self, max_budget: int) -> Floats:  # [max_budget + 1]
        """Verifying and overhead. Prompt rows move the drafts along the staircase but aren't charged to them."""
        count, context = len(self.lengths), float(self.lengths.mean())
        rows = np.append(count + self.num_prompt_rows + np.arange(max_budget + 1), count)
        ms = self.costs.ms(count, rows, context)
        return np.asarray(ms[-1] + np.maximum(ms[:-1] - ms[0], 0) + self.costs.overhead_ms)

    def attention_ms(self, sequences: Ints, depths: Ints) -> Floats:
        """For each slot, the cost of the attention tile that it opens, if it opens one."""
        table = self.costs.table
        if not table.attention_tile:
            return np.zeros(len(depths))
        tile_ms = self.lengths[sequences] * (table.attention_tile_ms * self.costs.drift / 1000)
        return np.asarray(tile_ms * (depths % table.attention_tile == 0))
