"""Who holds each block of a KV cache, and which full blocks can be found again by their key."""

import bisect
import heapq
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple


def num_alike(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens both begin with."""
    return sum(takewhile(bool, map(int.__eq__, one, other)))


class Key(NamedTuple):
    before: bytes  # stands for all that precedes the block
    tokens: tuple[int, ...]


class BlockPool:
    """A block is held by sequences, or idle (only the prefix cache has it), or empty."""

    def __init__(self, num_blocks: int, max_idle: int) -> None:
        """On a CPU, a block takes memory once it is first touched. No more than `max_idle` are kept at that price."""
        self._num_blocks = num_blocks
        self._max_idle = max_idle
        self._num_holders: list[int] = []  # of each block that was ever touched
        self._empty: list[int] = []  # a heap, of touched blocks
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._by_key: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}
        self._siblings: dict[bytes, list[Key]] = {}  # sorted, by what precedes them
        self.num_free = num_blocks  # idle ones included

    def take(self) -> int:
        """A block to write to."""
        if not self._empty:
            if len(self._num_holders) < self._num_blocks and len(self._idle) <= self._max_idle:
                self._empty.append(len(self._num_holders))
                self._num_holders.append(0)
            else:
                self._evict()
        return self._hold(heapq.heappop(self._empty))

    def find(self, key: Key) -> int | None:
        """The block with this key, which the caller now holds and must not write to."""
        block = self._by_key.get(key)
        return None if block is None else self._hold(block)

    def find_alike(self, key: Key) -> tuple[int, int]:
        """The most of these tokens that any block begins with, and that block, which the caller doesn't hold."""
        siblings = self._siblings.get(key.before, [])
        place = bisect.bisect(siblings, key)
        nearest = siblings[max(place - 1, 0) : place + 1]
        return max(((num_alike(key.tokens, each.tokens), self._by_key[each]) for each in nearest), default=(0, 0))

    def publish(self, block: int, key: Key) -> int:
        """Returns the block to hold from now on: another, if the same tokens were computed twice at once."""
        if (twin := self.find(key)) is not None:
            self.release(block)
            return twin
        self._by_key[key], self._keys[block] = block, key
        bisect.insort(self._siblings.setdefault(key.before, []), key)
        return block

    def withdraw(self, block: int) -> bool:
        """Makes a published block writable again, unless another sequence holds it too."""
        if self._num_holders[block] > 1:
            return False
        key = self._keys.pop(block)
        siblings = self._siblings[key.before]
        del self._by_key[key], siblings[bisect.bisect_left(siblings, key)]
        if not siblings:
            del self._siblings[key.before]
        return True

    def release(self, block: int) -> None:
        self._num_holders[block] -= 1
        if self._num_holders[block] == 0:
            self.num_free += 1
            if block in self._keys:
                self._idle[block] = None
            else:
                heapq.heappush(self._empty, block)

    def evict_all(self) -> None:
        while self._idle:
            self._evict()

    def _hold(self, block: int) -> int:
        if self._num_holders[block] == 0:
            self.num_free -= 1
            self._idle.pop(block, None)
        self._num_holders[block] += 1
        return block

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        self.withdraw(block)
        heapq.heappush(self._empty, block)
