"""Watches one rank while it lives: a heartbeat each second, a stack snapshot when it stalls, and its exit."""

import asyncio
import contextlib
import os
import time
from typing import Any

from msgspec.structs import replace

from groupshot_agent.inspection import exits, stack_snapshots
from groupshot_agent.inspection.exit_inquiry import ExitInquiry
from groupshot_agent.inspection.native_stacks import native_frames
from groupshot_agent.inspection.post_mortems import PostMortems
from groupshot_agent.supervisor import Supervisor
from groupshot_agent.workers import hook_link
from groupshot_agent.workers.registration import read_worker
from groupshot_agent.workers.shared_folder import SharedPath
from groupshot_core.protocol.captures import Worker
from groupshot_core.protocol.inspection import (
    ExitReport,
    Heartbeat,
    RankState,
    StackSnapshot,
    Thread,
    WorkerAddress,
)
from groupshot_core.protocol.stalls import StallPolicy
from groupshot_core.settings import AgentSettings
from groupshot_hook import wire
from groupshot_hook.inspection.system_calls import blocked_in

HEARTBEAT_INTERVAL_S = 1.0
_HEARTBEAT_TIMEOUT_S = 3600.0  # so that one request waits at a stopped worker, and not a queue of them
_MAX_SNAPSHOT_INTERVAL_S = 60.0


class RankWatcher:
    """Tracks one rank's progress, and saves a post-mortem when it stalls and when it ends."""

    def __init__(
        self,
        folder: SharedPath,
        worker: Worker,
        post_mortems: PostMortems,
        settings: AgentSettings | None = None,
        supervisor: Supervisor | None = None,
    ) -> None:
        self.folder = folder
        self.pod: dict[str, Any] | None = None
        self.inquiry = ExitInquiry(folder)
        self.ended: RankState | None = None
        self._worker = worker
        self._post_mortems = post_mortems
        self._stalls = StallPolicy((settings or AgentSettings.load()).hang_after_s)
        self._supervisor = supervisor or Supervisor()
        # The agent before this one may have seen the rank stall.
        earlier = post_mortems.read(WorkerAddress(worker.launch_id, worker.worker_id))
        self._stall_snapshot = earlier.look if earlier and earlier.look.threads else None
        self._waiting_snapshot: StackSnapshot | None = None  # from inside its latest collective
        self._heartbeat = earlier.look.pulse if earlier else Heartbeat()
        self._answered_s = time.monotonic()
        self._heartbeat_crashed = False
        self._next_snapshot_s = 0.0  # of idle time
        self._snapshot_lock = asyncio.Lock()
        self._lifeline_closed = asyncio.Event()
        self._lifeline_closed_ns: int | None = None
        self._stall_snapshot_s = time.monotonic()
        self._seen_alive = hook_link.is_alive(folder)
        self._lifeline: int | None = None  # a FIFO that the worker holds open, so it shows when that exits
        with contextlib.suppress(OSError):  # an older hook has none, and answers no heartbeat
            self._lifeline = (folder / wire.LIFELINE).open_fifo(os.O_RDONLY)
            asyncio.get_running_loop().add_reader(self._lifeline, self._on_lifeline_closed)

    def _on_lifeline_closed(self) -> None:
        """Records the time. Nothing is written to the FIFO, so being readable means that it was closed."""
        self._lifeline_closed_ns = time.time_ns()
        self.inquiry.process.read_status()
        self._close_lifeline()
        self._lifeline_closed.set()

    def _close_lifeline(self) -> None:
        if self._lifeline is not None:
            asyncio.get_running_loop().remove_reader(self._lifeline)
            os.close(self._lifeline)
            self._lifeline = None

    async def run(self) -> None:
        """Watches until the rank ends. The lifeline stays open through crashes, so no exit is seen late."""
        subject = "/".join(self.folder.parts)
        heartbeats = self._supervisor.start("heartbeat", self._poll_heartbeats, subject)
        try:
            await self._supervisor.run("rank watcher", self._watch_until_exit, subject)
            await self._supervisor.run("rank watcher", self._await_accounts_of_exit, subject)
        finally:
            self.inquiry.process.close()
            self._close_lifeline()
            heartbeats.cancel()

    async def _watch_until_exit(self) -> None:
        while not self.has_ended():
            self.inquiry.process.count_kills()
            if self._lifeline_closed_ns and time.time_ns() - self._lifeline_closed_ns > 2e9:
                self._lifeline_closed_ns = None  # the job closed the hook's descriptors, and lives on
            self._lifeline_closed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._lifeline_closed.wait(), HEARTBEAT_INTERVAL_S)
            if self._lifeline is not None:
                await self._snapshot_if_stalled()

    async def _await_accounts_of_exit(self) -> None:
        async for state in self.inquiry.corrections():
            if state != self.ended:
                self.ended = state
                self._post_mortems.save(state)

    async def _poll_heartbeats(self) -> None:
        if self._heartbeat_crashed:
            self._heartbeat_crashed, self._answered_s = False, time.monotonic()
        try:
            while self._lifeline is not None:
                heartbeat = await stack_snapshots.ask(self.folder, Heartbeat, _HEARTBEAT_TIMEOUT_S, "pulse")
                if heartbeat:
                    self._record_heartbeat(heartbeat)
                await asyncio.sleep(HEARTBEAT_INTERVAL_S)
        except Exception:
            self._heartbeat_crashed = True
            raise

    def _record_heartbeat(self, heartbeat: Heartbeat) -> None:
        if heartbeat.num_steps != self._heartbeat.num_steps or heartbeat.idle_s < self._heartbeat.idle_s:
            self._stall_snapshot, self._waiting_snapshot, self._next_snapshot_s = None, None, 0.0
        self._heartbeat, self._answered_s = heartbeat, time.monotonic()
        self.inquiry.note_heartbeat(heartbeat)

    def _current_heartbeat(self) -> Heartbeat:
        """Returns the last heartbeat, with the worker's silence since then added as idle time.

        A worker that cannot answer cannot step either. One that was not asked, after a crash, may well have.
        """
        heartbeat, silent_s = self._heartbeat, time.monotonic() - self._answered_s
        if silent_s < 1.5 * HEARTBEAT_INTERVAL_S or self._heartbeat_crashed:
            return heartbeat
        since_step_s = None if heartbeat.since_step_s is None else heartbeat.since_step_s + silent_s
        if heartbeat.since_progress_s is not None:
            heartbeat = replace(heartbeat, since_progress_s=heartbeat.since_progress_s + silent_s)
        return replace(heartbeat, since_step_s=since_step_s, still_s=heartbeat.still_s + silent_s)

    async def _snapshot_if_stalled(self) -> None:
        heartbeat = self._current_heartbeat()
        if self._stalls.is_stalled(heartbeat) and heartbeat.idle_s > self._next_snapshot_s:
            self._next_snapshot_s = heartbeat.idle_s + min(heartbeat.idle_s / 2, _MAX_SNAPSHOT_INTERVAL_S)
            await self.take_snapshot(self._stalls.hang_after_s)

    def last_known(self) -> RankState:
        """Returns the rank's state from memory, without asking the worker."""
        return self.ended or RankState(
            worker=self._worker, state="answered", look=StackSnapshot(pulse=self._current_heartbeat())
        )

    async def take_snapshot(self, floor_s: float, native: bool = False) -> RankState:
        """Returns the rank's state with its stacks. `floor_s` is the shortest pause that is a stall."""
        stalls = StallPolicy(floor_s)
        async with self._snapshot_lock:
            stacks = [] if self.has_ended() else await self._read_stacks(stalls)
        if self.has_ended():
            return self.last_known()
        with contextlib.suppress(OSError):
            self._worker = read_worker(self.folder, self._worker.node)
        if isinstance(stacks, StackSnapshot):
            state = RankState(worker=self._worker, state="answered", look=stacks)
        else:
            pid, thread_id = self.inquiry.process.pid, self._heartbeat.training_native_id
            call = blocked_in(pid, thread_id) if pid and pid == self._worker.pid else None
            threads = [replace(thread, system_call=call) if thread.trains else thread for thread in stacks]
            snapshot = StackSnapshot(pulse=self._current_heartbeat(), threads=threads)
            state = RankState(worker=self._worker, state="gil_held" if stacks else "silent", look=snapshot)
        if state.look.threads and stalls.is_stalled(state.look.pulse):
            self._stall_snapshot, self._stall_snapshot_s = state.look, time.monotonic()
            self._waiting_snapshot = exits.last_wait(self._waiting_snapshot, state.look)
            self._post_mortems.save(replace(state, pod=self.pod))
        if native and state.look.threads:
            frames = await native_frames(self.inquiry.process.pid, self._heartbeat.training_thread)
            threads = [
                replace(each, native_frames=frames) if each.trains else each for each in state.look.threads
            ]
            return replace(state, look=replace(state.look, threads=threads))
        return state

    async def _read_stacks(self, stalls: StallPolicy) -> StackSnapshot | list[Thread]:
        """Reads the stacks, and the collectives only of a rank that may be stalling: that holds its GIL."""
        training_id = self._heartbeat.training_thread
        stacks = await stack_snapshots.take_snapshot(self.folder, collectives=False, training_id=training_id)
        if isinstance(stacks, StackSnapshot):
            self._record_heartbeat(stacks.pulse)
            if stalls.may_be_stalling(stacks.pulse):
                full = await stack_snapshots.ask(self.folder, StackSnapshot, 2.0, "look", collectives=True)
                return full or stacks
        return stacks

    def has_ended(self) -> bool:
        """Returns whether the process is gone. The first time that it is, this saves its post-mortem."""
        if self.ended is None and not hook_link.is_alive(self.folder):
            report = None
            with contextlib.suppress(OSError):
                self._worker = read_worker(self.folder, self._worker.node)
                report = (self.folder / wire.LAST_WORDS).read_json(ExitReport)
            last_seen = self._stall_snapshot or StackSnapshot(pulse=self._heartbeat)
            gone_ns = self._lifeline_closed_ns or (time.time_ns() if self._seen_alive else None)
            rank_exit, snapshot = exits.conclude(
                report, last_seen, gone_ns, oom_kill=False, waiting=self._waiting_snapshot
            )
            exited_ns = rank_exit.time_ns or time.time_ns()
            worker = replace(
                self._worker, status="exited", exited_ns=exited_ns, num_steps=snapshot.pulse.num_steps
            )
            ended = RankState(worker=worker, state="ended", look=snapshot, pod=self.pod)
            self.ended = self.inquiry.begin(ended, rank_exit, self._stall_snapshot_s)
            self._post_mortems.save(self.ended)
        return self.ended is not None
