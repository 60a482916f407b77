"""Waits for another process's answer, without blaming that process for a pause of the agent."""

import asyncio
from typing import Any

_NUM_WAITS = 4  # into which a time-out is divided


async def ends_within(exchange: asyncio.Task[Any], timeout_s: float) -> bool:
    """Waits for the task, and returns whether it ended. It is never cancelled here.

    On a starved node the agent can be paused for longer than the time-out, with the answer already in its
    socket. Such a pause uses up only one of the waits.
    """
    for _ in range(_NUM_WAITS):
        await asyncio.wait([exchange], timeout=timeout_s / _NUM_WAITS)
        if exchange.done():
            return True
    return False
