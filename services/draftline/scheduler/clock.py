"""The scheduler tells the time by its event loop, so that it runs unchanged on a simulated one."""

import asyncio


def now() -> float:
    """In seconds, on a steady clock."""
    return asyncio.get_running_loop().time()


def now_ns() -> int:
    return int(now() * 1e9)
