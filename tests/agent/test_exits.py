"""How a rank's end is told, where that takes a GPU or a cluster to bring about."""

from datetime import UTC, datetime

import msgspec
import pytest

from groupshot_agent.inspection.exit_sources import from_pod
from groupshot_agent.inspection.exits import ExitFacts, last_wait, with_facts
from groupshot_analysis.diagnosis.hangs.blame import find_hang
from groupshot_analysis.diagnosis.hangs.exit_order import describe_exit, first_to_go
from groupshot_analysis.diagnosis.hangs.out_of_memory import find_out_of_memory
from groupshot_core.protocol.captures import Worker
from groupshot_core.protocol.inspection import (
    Collective,
    ProcessGroup,
    RankExit,
    RankState,
    StackSnapshot,
    Thread,
)
from tests.support.stand_in_worker import registration

ENDED_S = 1_800_000_000
KILLED = RankExit(how="killed", time_ns=ENDED_S * 10**9)


def ended(rank, ending, look):
    worker = msgspec.convert(registration(rank=rank, world_size=2), Worker)
    return RankState(worker=worker, state="ended", look=look, ending=ending)


def recorder(waited_s):
    call = Collective(seq=9, op="all_reduce", inputs="", age_s=waited_s or 0, done=False, timeout_s=600)
    calls = [call] if waited_s else []
    return StackSnapshot(
        groups=[
            ProcessGroup(name="0", backend="nccl", ranks=None, last_seq=8 + len(calls), collectives=calls)
        ]
    )


@pytest.mark.parametrize(
    ("waited_s", "returncode", "how"),
    [(570, -6, "timed_out"), (570, None, "timed_out"), (60, -6, "killed"), (570, -11, "killed")],
)
def test_only_an_abort_at_a_collectives_time_out_is_the_watchdogs(waited_s, returncode, how):
    assert with_facts(KILLED, recorder(waited_s), 30, ExitFacts(returncode)).how == how


def test_the_rank_that_the_watchdog_aborts_is_a_victim():
    later = RankExit(how="killed", time_ns=KILLED.time_ns + 10**9)
    ranks = [
        ended(0, with_facts(KILLED, recorder(570), 30, ExitFacts(-6)), recorder(570)),
        ended(1, with_facts(later, recorder(None), 30, ExitFacts(-15)), recorder(None)),
    ]
    assert "NCCL's watchdog" in first_to_go(ranks).evidence and "victim" in first_to_go(ranks).evidence
    assert find_hang(ranks, 2, 5).ranks == [1]


def stamp(after_s):
    return datetime.fromtimestamp(ENDED_S + after_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def pod(container="train", after_s=1, reason="OOMKilled", code=137, **metadata):
    terminated = {"reason": reason, "exitCode": code, "finishedAt": stamp(after_s)}
    containers = [{"name": "train", "env": [{"name": "GROUPSHOT_SHARED_DIR"}]}, {"name": "logs"}]
    status = {
        "containerStatuses": [{"name": container, "state": {}, "lastState": {"terminated": terminated}}]
    }
    return {"metadata": metadata, "spec": {"containers": containers}, "status": status}


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (pod(), "out-of-memory kill"),
        (pod(container="logs"), "nothing that could be read"),
        (pod(after_s=-300), "nothing that could be read"),
        (pod(reason="Error", code=139), "by SIGSEGV"),
        (pod(reason="Error", deletionTimestamp=stamp(28), deletionGracePeriodSeconds=30), "pod was deleted"),
        (pod(deletionTimestamp=stamp(35), deletionGracePeriodSeconds=30), "out-of-memory kill"),
        (None, "pod was deleted"),
    ],
)
def test_the_containers_status_says_how_it_ended(state, words):
    ending = with_facts(KILLED, StackSnapshot(), 0, from_pod(state, ENDED_S, was_first_process=True))
    assert words in describe_exit(ended(0, ending, StackSnapshot()))


NEW = (
    "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
    "80.00 GiB of which 1.00 GiB is free. Including non-PyTorch memory, this process has 79.00 GiB memory in "
    "use. Of the allocated memory {} GiB is allocated by PyTorch, and {} is reserved by PyTorch but "
    "unallocated."
)
OLD = (
    "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 80.00 GiB total capacity; "
    "77.00 GiB already allocated; 1.00 GiB free; 78.00 GiB reserved in total by PyTorch)"
)


@pytest.mark.parametrize(
    ("message", "held", "next_step"),
    [
        (NEW.format("77.00", "1024.00 MiB"), "82.7 GB allocated, of 83.8 GB reserved", "smaller batch"),
        (OLD, "82.7 GB allocated, of 83.8 GB reserved", "smaller batch"),
        (NEW.format("60.00", "18.00 GiB"), "64.4 GB allocated, of 83.8 GB reserved", "expandable_segments"),
        (NEW.format("30.00", "0 bytes"), "32.2 GB allocated, of 32.2 GB reserved", "nvidia-smi"),
    ],
)
def test_a_gpu_that_ran_out_gives_its_sizes_and_the_line(message, held, next_step):
    frames = ["linear (/env/site-packages/torch/nn/functional.py:9)", "attend (/job/model.py:40)"]
    look = StackSnapshot(threads=[Thread("MainThread", frames, trains=True)])
    finding = find_out_of_memory([ended(1, RankExit(how="exception", time_ns=1, exception=message), look)])
    assert (finding.cause, finding.ranks, str(finding.code)) == ("out_of_memory", [1], "attend (model.py:40)")
    assert "asked its GPU for 2.15 GB, with 1.07 GB of 85.9 GB free" in finding.evidence
    assert held in finding.evidence and next_step in finding.next_step


def test_a_wait_is_remembered_until_the_rank_issues_another_collective():
    def all_done(last_seq):
        group = ProcessGroup(name="0", backend="nccl", ranks=None, last_seq=last_seq, collectives=[])
        return StackSnapshot(groups=[group])

    waiting, waiting_longer, unread = recorder(5), recorder(8), StackSnapshot()
    assert last_wait(waiting, waiting_longer) is waiting_longer
    assert last_wait(waiting, all_done(9)) is last_wait(waiting, unread) is waiting
    assert last_wait(waiting, all_done(10)) is last_wait(None, all_done(9)) is None
