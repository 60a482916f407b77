"""Gets a worker's stacks: from its hook's thread, or by signal if something holds the GIL.

`groupshot_hook.inspection.signal_dump` says why the signal is sent only after two probes.
"""

import asyncio
import contextlib
import os
import re
import time
from typing import TypeVar

from groupshot_agent.workers import hook_link
from groupshot_agent.workers.shared_folder import SharedPath
from groupshot_core.protocol.inspection import StackSnapshot, Thread
from groupshot_hook import wire
from groupshot_hook.inspection.frames import as_text

T = TypeVar("T")
_PROBE_AFTER_S = 0.25
_SNAPSHOT_TIMEOUT_S = 2.5
_QUIET_S = 0.1  # a dump has no end mark, so it has ended when nothing comes for this long
_MAX_DUMP_BYTES = 1 << 20
_THREAD = re.compile(r"(?:Current t|T)hread 0x([0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')


async def ask(folder: SharedPath, kind: type[T], within_s: float, op: str, **fields: object) -> T | None:
    """Sends a request to the hook's inspection thread, and returns its answer, or None if none came."""
    return await hook_link.ask(folder, {"op": op, **fields}, kind, wire.INSPECT, within_s)


async def take_snapshot(
    folder: SharedPath, *, collectives: bool, training_id: int | None
) -> StackSnapshot | list[Thread]:
    """Returns the hook's snapshot, or only the threads if they had to be read by signal.

    An empty list means that the process is not running. Make only one call at a time for each worker.
    """
    request = asyncio.create_task(
        ask(folder, StackSnapshot, _SNAPSHOT_TIMEOUT_S, "look", collectives=collectives)
    )

    async def answer_within(seconds: float) -> StackSnapshot | None:
        await asyncio.wait([request], timeout=seconds)
        return request.result() if request.done() else None

    try:
        position, deadline_s = None, time.monotonic() + _SNAPSHOT_TIMEOUT_S
        while not (answer := await answer_within(_PROBE_AFTER_S)) and time.monotonic() < deadline_s:
            earlier, position = position, await _dump(folder, wire.PROBE)
            if request.done() and request.result():
                continue
            if not position and earlier == "":
                return []
            if position and position == earlier:  # its thread ran twice, and has not moved
                return parse_dump(await _dump(folder, wire.DUMP), training_id)
            if request.done():
                await asyncio.sleep(_PROBE_AFTER_S)
        # The deadline may have passed while the agent itself was paused, with the answer waiting.
        return answer or await answer_within(_PROBE_AFTER_S) or []
    finally:
        request.cancel()


def _drain(fd: int) -> bytes:
    try:
        return os.read(fd, _MAX_DUMP_BYTES)
    except BlockingIOError:
        return b""


async def _dump(folder: SharedPath, trigger_name: str) -> str:
    """Writes to one of the worker's trigger FIFOs, and returns what faulthandler prints in response."""
    text = b""
    with contextlib.suppress(OSError), contextlib.ExitStack() as closing:
        output = (folder / wire.STACKS).open_fifo(os.O_RDONLY)
        closing.callback(os.close, output)
        trigger = (folder / trigger_name).open_fifo(os.O_RDWR)
        closing.callback(os.close, trigger)
        _drain(output)
        _drain(trigger)
        os.write(trigger, b"!")
        for _ in range(5):
            await asyncio.sleep(_QUIET_S)
            more = _drain(output)
            text += more
            if text and not more:
                break
    return text.decode(errors="replace")


def parse_dump(text: str, training_id: int | None) -> list[Thread]:
    """Parses faulthandler's dump. With no known training thread, it takes the main one, which is last."""
    stacks: dict[int, list[tuple[str, str, str]]] = {}
    frames: list[tuple[str, str, str]] = []
    for line in text.splitlines():
        if thread := _THREAD.match(line):
            frames = stacks[int(thread[1], 16)] = []
        elif frame := _FRAME.fullmatch(line):
            frames.append((frame[3], frame[1], frame[2]))
    if training_id not in stacks:
        training_id = next(reversed(stacks), None)
    return [
        Thread(
            "training" if thread_id == training_id else "unnamed", as_text(stack), thread_id == training_id
        )
        for thread_id, stack in stacks.items()
        if thread_id == training_id or not any("/groupshot_hook/" in file for _, file, _ in stack[-4:])
    ]
