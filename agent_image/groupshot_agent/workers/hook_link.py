"""Sends requests to a worker's hook. `groupshot_hook.wire` describes the protocol."""

import asyncio
from typing import TypeVar

import msgspec

from groupshot_agent.answers import ends_within
from groupshot_agent.workers.shared_folder import SharedPath
from groupshot_hook import wire

T = TypeVar("T")
_ANSWER_TIMEOUT_S = 1.0
_MAX_ANSWER_BYTES = 2 << 20


async def ask(
    worker_dir: SharedPath,
    message: dict[str, object],
    kind: type[T],
    socket_name: str = wire.CONTROL,
    timeout_s: float = _ANSWER_TIMEOUT_S,
) -> T | None:
    """Sends one message to the hook and returns its answer.

    Returns None if no valid answer came: the process is gone or suspended, or something holds its GIL.
    """
    exchange = asyncio.create_task(_exchange(worker_dir / socket_name, message, kind))
    try:
        return exchange.result() if await ends_within(exchange, timeout_s) else None
    finally:
        exchange.cancel()


async def _exchange(socket_path: SharedPath, message: dict[str, object], kind: type[T]) -> T | None:
    try:
        with socket_path.socket_address() as address:
            reader, writer = await asyncio.open_unix_connection(address, limit=_MAX_ANSWER_BYTES)
        try:
            writer.write(msgspec.json.encode(message) + b"\n")
            return msgspec.json.decode(await reader.readline(), type=kind)
        finally:
            writer.close()
    except (OSError, ValueError, RecursionError):
        return None


def is_alive(worker_dir: SharedPath) -> bool:
    """Returns whether the worker's process still holds the lock in its folder."""
    return (worker_dir / wire.ALIVE).is_locked()
