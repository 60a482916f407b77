"""Takes a target from dispatched to written: sends the order to the worker, then watches its folder."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from groupshot_agent.capture.dynolog import Dynolog
from groupshot_agent.capture.dynolog_offer import DynologOffer
from groupshot_agent.capture.state import CaptureRecord, TargetFailed
from groupshot_agent.workers import hook_link
from groupshot_agent.workers.shared_folder import SharedPath
from groupshot_core.formats.request import DEFAULT_MAX_PAUSE_S
from groupshot_core.formats.target import Cost, Reason, State
from groupshot_core.protocol.captures import Worker
from groupshot_core.text import MB
from groupshot_hook import wire

_WATCH_INTERVAL_S = 0.05
_QUIET_INTERVAL_S = 0.25  # until the window ends, when no trace can appear
_RETRY_INTERVAL_S = 0.2
_MAX_TEXT_CHARS = 500


class Recording:
    """One worker's recording of a trace, as the agent sees it."""

    def __init__(
        self, record: CaptureRecord, target_id: str, shared: SharedPath, dynolog: Dynolog | None
    ) -> None:
        self._dynolog = dynolog
        self._notes: list[str] = []
        self._record = record
        self._target_id = target_id
        target = record.targets[target_id]
        self._worker_dir = shared / (target.launch_id or "") / (target.worker_id or "")
        self.capture_dir = self._worker_dir / wire.CAPTURES / record.capture_id

    async def until_written(self) -> None:
        """Starts the recording, and returns once its trace is written. Raises `TargetFailed`."""
        if self.progress() is None:  # otherwise the worker accepted before this agent restarted
            dynolog = await self._dynolog_offer()
            order = self._order(via_dynolog=dynolog is not None)
            await self._send_order(order)  # first, so that the hook's guards are active when Kineto starts
            if dynolog:
                await dynolog.send(order, on_busy=lambda: self._update(state=State.BUSY))
                self._update(state=State.DISPATCHED)
        await self._wait_for_trace()

    async def cancel(self) -> None:
        """Asks the worker to stop recording. If it does not hear, its hook ends the capture by itself."""
        await hook_link.ask(self._worker_dir, {"op": "cancel", "capture_id": self._record.capture_id}, Worker)

    def progress(self) -> wire.Progress | None:
        try:
            return (self.capture_dir / wire.PROGRESS).read_json(wire.Progress)
        except OSError:
            return None

    def _update(self, **changes: object) -> None:
        self._record.update(replace(self._record.targets[self._target_id], **changes))

    async def _dynolog_offer(self) -> DynologOffer | None:
        """Returns the way to trigger this worker through dynolog, or None if the hook must do it."""
        if not (self._dynolog and self._record.dispatch.request.seconds):
            return None
        offer = DynologOffer.for_worker(self._dynolog, self._worker_dir)
        if offer and (objection := await offer.objection()):
            self._notes.append(f"Not through dynolog: {objection}.")
            return None
        return offer

    def _order(self, via_dynolog: bool) -> wire.Order:
        dispatch = self._record.dispatch
        request, start = dispatch.request, dispatch.start
        # A dispatch that arrives late keeps its allowance: the other nodes may be just as late.
        late_ns = max(0, self._record.received_ns - start.time_ns)
        return {
            "capture_id": self._record.capture_id,
            "seconds": request.seconds,
            "steps": request.steps,
            "start_ns": start.time_ns,
            "start_step": start.step,
            "latest_start_ns": start.latest_ns + late_ns,
            "step_timeout_s": dispatch.limits.step_timeout_s,
            "activities": list(self._record.targets[self._target_id].activities),
            "shapes": request.shapes,
            "stacks": request.stacks,
            "memory": request.memory,
            "memory_budget_bytes": int(dispatch.limits.memory_budget_mb * MB),
            "num_neighbours": len(self._record.targets),
            "via_dynolog": via_dynolog,
            "max_pause_s": request.max_pause or DEFAULT_MAX_PAUSE_S,
        }

    async def _send_order(self, order: wire.Order) -> None:
        """Sends the order until the worker accepts it, or it is too late to share the window."""
        while True:
            # Until the latest start, a worker may accept an order even though its answer comes too late.
            is_last_try = time.time_ns() > order["latest_start_ns"]
            answer = await hook_link.ask(self._worker_dir, {"op": "start", "order": order}, wire.Answer)
            # A worker that is too busy to answer may be recording already, and then its folder shows it.
            if (answer and answer["result"] == "accepted") or self.progress():
                self._update(state=State.DISPATCHED)
                return
            if answer and answer["result"] == "refused":
                raise _as_failure(answer)
            if answer:
                self._update(state=State.BUSY)
                if time.time_ns() + 2 * _RETRY_INTERVAL_S * 1e9 > order["latest_start_ns"]:
                    raise _as_failure(answer)
            elif not hook_link.is_alive(self._worker_dir):
                raise TargetFailed(Reason.WORKER_EXITED, "The worker exited before the capture began.")
            elif is_last_try:
                raise _unresponsive()
            await asyncio.sleep(_RETRY_INTERVAL_S)

    async def _wait_for_trace(self) -> None:
        """Polls the worker's progress. The deadline moves on for as long as the worker shows activity."""
        dispatch = self._record.dispatch
        window_s, timeout_s = dispatch.request.seconds or 0, dispatch.limits.write_timeout_s
        until_start_s = max(0.0, dispatch.start.time_ns / 1e9 - time.time())
        deadline_s = time.monotonic() + until_start_s + window_s + timeout_s
        window_ends_s = time.monotonic() + until_start_s + window_s
        last_activity: object = None
        while True:
            # In this order, so that a worker that finishes and exits in between is not taken for dead.
            alive, progress = hook_link.is_alive(self._worker_dir), self.progress()
            if progress:
                if progress["state"] == "triggered" and self._record.targets[self._target_id].engine is None:
                    deadline_s = max(deadline_s, time.monotonic() + window_s + timeout_s)
                if self._apply_progress(progress):
                    return
            if not alive:
                raise TargetFailed(Reason.WORKER_EXITED, "The worker exited during the capture.")
            activity = (progress and progress["heartbeat"], self._bytes_written())
            if activity != last_activity:
                last_activity, deadline_s = activity, max(deadline_s, time.monotonic() + timeout_s)
            elif time.monotonic() > deadline_s:
                if await hook_link.ask(self._worker_dir, {"op": "status"}, Worker) is None:
                    raise _unresponsive()
                raise TargetFailed(Reason.TIMED_OUT, f"No trace appeared or grew for {timeout_s:g} s.")
            await asyncio.sleep(_QUIET_INTERVAL_S if time.monotonic() < window_ends_s else _WATCH_INTERVAL_S)

    def _apply_progress(self, progress: wire.Progress) -> bool:
        """Shows the worker's progress in the node manifest, and returns whether the trace is written."""
        if progress["state"] == "failed":
            raise _as_failure(progress)
        if progress["state"] == "accepted":
            return False
        written = progress["state"] == "written"
        self._update(
            state=State.WRITTEN if written else State.TRIGGERED,
            engine="kineto" if progress["engine"] == "kineto" else "steps",
            notes=[note[:_MAX_TEXT_CHARS] for note in (*self._notes, *progress["notes"][:8])],
            cost=_cost(progress) if written else None,
            ended_early=bool(progress.get("ended_early")),
        )
        return written

    def _bytes_written(self) -> int:
        with contextlib.suppress(OSError):
            return sum(path.stat().st_size for path in self.capture_dir.children() if ".json." in path.name)
        return 0


def _cost(progress: wire.Progress) -> Cost:
    return Cost(
        pause_ms=progress["pause_ms"],
        step_before_ms=progress["step_before_ms"],
        memory_growth_bytes=progress["memory_growth_bytes"],
    )


def _as_failure(message: wire.Answer | wire.Progress) -> TargetFailed:
    reason = next((known for known in Reason if known == message["reason"]), Reason.PROFILER_ERROR)
    return TargetFailed(reason, (message["detail"] or "The worker gave no detail.")[:_MAX_TEXT_CHARS])


def _unresponsive() -> TargetFailed:
    return TargetFailed(
        Reason.WORKER_UNRESPONSIVE, "The worker is alive but silent: it is stopped, or a call holds its GIL."
    )
