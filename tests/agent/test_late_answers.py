"""A worker or dynolog is called silent only if the agent listened for it, and it did not answer."""

import asyncio
import contextlib
import json
import struct
import time

import pytest
from msgspec.structs import replace

from groupshot_agent.capture import dynolog
from groupshot_agent.capture.recording import Recording
from groupshot_agent.capture.state import CaptureRecord, TargetFailed
from groupshot_agent.inspection import stack_snapshots
from groupshot_agent.workers import hook_link
from groupshot_agent.workers.shared_folder import SharedPath
from groupshot_core.protocol.captures import Start
from groupshot_core.store.folder import FolderStore
from groupshot_hook import wire
from tests.agent.dispatches import CAPTURE_ID, dispatch_to, write_trace

ACCEPTED = {"result": "accepted", "reason": None, "detail": None}
TOO_LATE = {"result": "refused", "reason": "window_missed", "detail": "It came too late."}
TIMEOUT_S = 0.2


@pytest.fixture
def worker_dir(tmp_path, monkeypatch):
    monkeypatch.setattr(hook_link, "is_alive", lambda folder: True)
    (tmp_path / "launch/worker").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "launch/worker")  # a socket's whole path may be too long
    return SharedPath(tmp_path) / "launch" / "worker"


def run_beside_hook(work, answer, socket_name=wire.CONTROL):
    """The hook shares the agent's event loop, so a blocking `answer` pauses the agent. None hangs up."""

    async def serve(reader, writer):
        with contextlib.closing(writer):
            if reply := await answer(json.loads(await reader.readline())):
                writer.write(json.dumps(reply).encode() + b"\n")

    async def both():
        async with await asyncio.start_unix_server(serve, socket_name):
            return await work

    return asyncio.run(both())


def answer_during_a_pause(reply):
    async def answer(message):
        time.sleep(2 * TIMEOUT_S)
        await asyncio.sleep(0.01)  # a process that is continued runs its timers before it reads its sockets
        return reply

    return answer


def record_with_start_closing_in(seconds, tmp_path):
    dispatch = dispatch_to(FolderStore(tmp_path / "store").grant(60))
    now_ns = time.time_ns()
    dispatch = replace(dispatch, start=Start(now_ns, 0, now_ns + int(seconds * 1e9)))
    return CaptureRecord(tmp_path / CAPTURE_ID, dispatch, now_ns, {"rank-0": dispatch.targets[0]})


def until_written(record, worker_dir):
    return Recording(record, "rank-0", SharedPath(worker_dir.root), None).until_written()


def test_an_answer_that_came_while_the_agent_was_paused_is_read(worker_dir):
    asking = hook_link.ask(worker_dir, {"op": "status"}, dict, timeout_s=TIMEOUT_S)
    assert run_beside_hook(asking, answer_during_a_pause({"rank": 3})) == {"rank": 3}


def test_stacks_that_came_while_the_agent_was_paused_are_read(worker_dir, monkeypatch):
    monkeypatch.setattr(stack_snapshots, "_SNAPSHOT_TIMEOUT_S", TIMEOUT_S)
    taking = stack_snapshots.take_snapshot(worker_dir, collectives=False, training_id=None)
    snapshot = run_beside_hook(taking, answer_during_a_pause({"pulse": {"num_steps": 7}}), wire.INSPECT)
    assert snapshot.pulse.num_steps == 7


def test_a_reply_of_dynolog_that_came_while_the_agent_was_paused_is_read(monkeypatch):
    monkeypatch.setattr(dynolog, "_TIMEOUT_S", TIMEOUT_S)
    answer = answer_during_a_pause(
        b'{"processesMatched": [7], "activityProfilersTriggered": [7], "activityProfilersBusy": 0}'
    )

    async def serve(reader, writer):
        with contextlib.closing(writer):
            (size,) = struct.unpack("i", await reader.readexactly(4))
            reply = await answer(await reader.readexactly(size))
            writer.write(struct.pack("i", len(reply)) + reply)

    async def trigger():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            return await dynolog.Dynolog(*server.sockets[0].getsockname()).trigger(7, "")

    assert asyncio.run(trigger()).triggered == [7]


def test_a_hook_that_never_answers_is_given_up(worker_dir):
    asking = hook_link.ask(worker_dir, {"op": "status"}, dict, timeout_s=TIMEOUT_S)
    assert run_beside_hook(asking, lambda message: asyncio.Event().wait()) is None


def test_a_worker_whose_acceptance_was_lost_still_delivers(tmp_path, worker_dir, monkeypatch):
    record, asked = record_with_start_closing_in(3600, tmp_path), []

    async def answer(message):
        asked.append(message)
        if len(asked) == 1:  # the answer is lost, and the latest start passes meanwhile
            monkeypatch.setattr(time, "time_ns", lambda: message["order"]["latest_start_ns"] + 1)
            return None
        write_trace(tmp_path / "launch/worker")
        return ACCEPTED

    run_beside_hook(until_written(record, worker_dir), answer)
    assert record.targets["rank-0"].state == "written"


@pytest.mark.parametrize("is_alive", [True, False], ids=["holds its GIL", "exited"])
def test_a_worker_that_recorded_delivers_though_it_never_answered(
    tmp_path, worker_dir, monkeypatch, is_alive
):
    monkeypatch.setattr(hook_link, "is_alive", lambda folder: is_alive)
    record = record_with_start_closing_in(0, tmp_path)

    async def answer(message):
        write_trace(tmp_path / "launch/worker")

    run_beside_hook(until_written(record, worker_dir), answer)
    assert record.targets["rank-0"].state == "written"


@pytest.mark.parametrize(("reply", "reason"), [(TOO_LATE, "window_missed"), (None, "worker_unresponsive")])
def test_a_worker_is_asked_once_more_after_the_latest_start(tmp_path, worker_dir, reply, reason):
    async def answer(message):
        return reply if time.time_ns() > message["order"]["latest_start_ns"] else None

    with pytest.raises(TargetFailed) as failure:
        run_beside_hook(until_written(record_with_start_closing_in(TIMEOUT_S, tmp_path), worker_dir), answer)
    assert failure.value.reason == reason
