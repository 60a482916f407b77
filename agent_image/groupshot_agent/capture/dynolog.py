"""A client of stock dynolog, which reaches Kineto at sites whose workers already poll it.

Its reply keeps three things apart. *Matched*: it knows a process with this PID among its ancestors, which may
have been dead for a minute. *Triggered*: it has queued the request for that process's next poll. *Busy*: an
earlier request is still queued. None says that a profiler started: only the worker's hook reports that.
"""

import asyncio
import struct

import msgspec

from groupshot_agent.answers import ends_within

_LENGTH = struct.Struct("i")  # in the machine's own byte order, which both ends share
_MAX_REPLY_BYTES = 1 << 20
_TIMEOUT_S = 1.0


class DynologReply(msgspec.Struct, frozen=True):
    matched: list[int] = msgspec.field(name="processesMatched")
    triggered: list[int] = msgspec.field(name="activityProfilersTriggered")
    num_busy: int = msgspec.field(name="activityProfilersBusy")


class Dynolog:
    """A client of dynolog's RPC port. Its methods raise OSError."""

    def __init__(self, host: str, port: int) -> None:
        self._address = (host, port)

    async def matches(self, pid: int) -> list[int]:
        """Returns the PIDs that a request for this PID would reach. A limit of 0 triggers none of them."""
        return (await self._request(pid, "", process_limit=0)).matched

    async def trigger(self, pid: int, config: str) -> DynologReply:
        """Queues a Kineto configuration for the process with this PID."""
        return await self._request(pid, config, process_limit=1)

    async def _request(self, pid: int, config: str, process_limit: int) -> DynologReply:
        if pid <= 0:
            raise OSError("to dynolog, that PID means every process")
        call = {"fn": "setKinetOnDemandRequest", "config": config, "job_id": 0, "pids": [pid]}
        message = msgspec.json.encode(call | {"process_limit": process_limit})
        # dynolog dies of SIGPIPE if its caller has gone, so a late answer is still read in the background.
        exchange = asyncio.create_task(self._exchange(message))
        exchange.add_done_callback(lambda done: done.cancelled() or done.exception())
        if not await ends_within(exchange, _TIMEOUT_S):
            raise OSError(f"no answer in {_TIMEOUT_S:g} s")
        try:
            return msgspec.json.decode(exchange.result(), type=DynologReply)
        except (EOFError, msgspec.DecodeError) as error:
            raise OSError(f"an unreadable answer ({error})") from error

    async def _exchange(self, message: bytes) -> bytes:
        """Makes one call on a new connection: dynolog serves one at a time, so an idle one blocks it."""
        async with asyncio.timeout(60 * _TIMEOUT_S):
            reader, writer = await asyncio.open_connection(*self._address)
            try:
                writer.write(_LENGTH.pack(len(message)) + message)
                (size,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                if not 0 <= size <= _MAX_REPLY_BYTES:
                    raise EOFError(f"a length of {size}")
                return await reader.readexactly(size)
            finally:
                writer.close()
