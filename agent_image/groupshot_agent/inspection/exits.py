"""Works out how a rank ended, from its exit report and from what the agent saw up to that moment."""

import re
import signal
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from groupshot_core.protocol.inspection import ExitReport, RankExit, StackSnapshot

# The error messages of gloo, NCCL and torch's store.
_TIMED_OUT = re.compile(
    r"Timed out waiting|Application timeout|collective operation timeout|Dist\w+Error: .*(?i:time(d )?out)"
)
_PEER_LOST = re.compile(r"Connection (closed|reset) by peer|remote process exited|ncclRemoteError")
_NEARLY = 0.9  # of its time-out: the first watchdog to fire tells the others to abort


class ExitFacts(NamedTuple):
    """What the kernel, the launcher or Kubernetes says of a worker's end."""

    returncode: int | None = None  # as subprocess gives it: minus the number of a signal
    oom_kill: bool = False
    memory_limit_bytes: int | None = None
    pod_deleted: bool = False
    pod_note: str | None = None
    has_container_ended: bool = False

    def joined(self, other: "ExitFacts") -> "ExitFacts":
        known = {
            name: value
            for name, value in self._asdict().items()
            if value or (name, value) == ("returncode", 0)
        }
        return other._replace(**known)


def with_facts(ending: RankExit, seen: StackSnapshot, since_seen_s: float, facts: ExitFacts) -> RankExit:
    """`seen` was taken `since_seen_s` before the end."""
    code = facts.returncode
    names = {each.value: each.name for each in signal.Signals}
    name = names.get(-code, f"signal {-code}") if code and code < 0 else None
    is_oom = facts.oom_kill and ending.how == "killed" and code in (None, -signal.SIGKILL)
    is_overdue = any(
        call.timeout_s and not call.done and call.age_s + since_seen_s >= _NEARLY * call.timeout_s
        for group in seen.groups or []
        for call in group.collectives
        if group.backend != "gloo"
    )
    is_aborted = is_overdue and code in (None, -signal.SIGABRT) and not (is_oom or facts.pod_deleted)
    return replace(
        ending,
        how="timed_out" if ending.how == "killed" and is_aborted else ending.how,
        oom_kill=is_oom,
        signal=name,
        exit_code=None if name else code,
        pod_deleted=facts.pod_deleted,
        pod_note=facts.pod_note,
        memory_limit_bytes=facts.memory_limit_bytes or seen.pulse.memory_limit_bytes,
    )


def num_oom_kills() -> int:
    """Returns the whole node's count of out-of-memory kills, also inside a container."""
    try:
        match = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(match[1]) if match else 0


def _classify(exception: str | None) -> Literal["exited", "exception", "timed_out", "peer_lost"]:
    if exception is None:
        return "exited"
    if _TIMED_OUT.search(exception):
        return "timed_out"
    from_torch = exception.startswith(("RuntimeError", "Dist"))  # not, say, a download's ConnectionError
    return "peer_lost" if from_torch and _PEER_LOST.search(exception) else "exception"


def last_wait(earlier: StackSnapshot | None, newest: StackSnapshot) -> StackSnapshot | None:
    """Returns the snapshot that shows the rank waiting in its latest collective, if either does.

    A collective that has failed counts as done, and the rank may then take long to clean up.
    """
    if any(not call.done for group in newest.groups or [] for call in group.collectives):
        return newest
    last_seqs = {group.name: group.last_seq for group in (earlier and earlier.groups) or []}
    has_gone_on = any(group.last_seq != last_seqs.get(group.name) for group in newest.groups or [])
    return None if has_gone_on else earlier


def conclude(
    words: ExitReport | None,
    seen: StackSnapshot,
    gone_ns: int | None,
    oom_kill: bool,
    waiting: StackSnapshot | None = None,
) -> tuple[RankExit, StackSnapshot]:
    """Returns how the rank ended, and the snapshot that best shows what it was doing.

    `words` is its exit report, if it wrote one. `seen` is its last heartbeat, with its stacks if it was
    stalled. `waiting` is from `last_wait`.
    """
    if words is None:
        return RankExit(how="killed", time_ns=gone_ns, oom_kill=oom_kill), seen
    rank_exit = RankExit(how=_classify(words.exception), time_ns=words.time_ns, exception=words.exception)
    if rank_exit.how in ("timed_out", "peer_lost") and (waiting or seen.groups):
        return rank_exit, waiting or seen  # in the report, the collective that it waited in counts as done
    return rank_exit, _with_last_collective_open(words.look) if rank_exit.how == "timed_out" else words.look


def _with_last_collective_open(snapshot: StackSnapshot) -> StackSnapshot:
    """Returns the snapshot with its newest collective, the one that timed out, marked as not done."""
    groups = [group for group in snapshot.groups or [] if group.collectives]
    if not groups:
        return snapshot
    latest = min(groups, key=lambda group: group.collectives[-1].age_s)
    *earlier, last = latest.collectives
    reopened = replace(latest, collectives=[*earlier, replace(last, done=False)])
    return replace(snapshot, groups=[reopened if group is latest else group for group in groups])
