"""Sweeps over the CPU's events: call trees, self time, and the operator that each GPU launch belongs to."""

from pathlib import Path

import numpy as np

from groupshot_analysis.arrays import ABSENT, EVENT, Array, join, select, sum_by
from groupshot_analysis.per_rank.coverage import Coverage
from groupshot_analysis.per_rank.decoding.sorted_runs import SortedRuns
from groupshot_analysis.per_rank.decoding.vocabulary import Role, Vocabulary, has
from groupshot_analysis.per_rank.steps import StepTimes
from groupshot_analysis.per_rank.stepwise.call_times import CallTimes
from groupshot_analysis.per_rank.stepwise.outline import Outline
from groupshot_analysis.per_rank.stepwise.python_times import PythonTimes
from groupshot_analysis.per_rank.totals import Totals
from groupshot_analysis.per_rank.transfers import transfer_calls
from groupshot_analysis.tables import TableWriter, Text

DATA_LOADING = 4  # its bit in the host's coverage
_IN_OUTLINE = Role.WORK | Role.FORWARD | Role.BACKWARD | Role.STEP_ANCHOR | Role.SYNC | Role.ISSUE | Role.WAIT

# `operator` is a label. `arithmetic`, `call` and `outer_call` are details of the events around the launch,
# and `arithmetic_start` tells one call of that operator from the next.
LAUNCH = np.dtype(
    [(name, "i8") for name in ("correlation", "start", "end", "arithmetic_start")]
    + [(name, "i4") for name in ("operator", "arithmetic", "call", "outer_call", "label")]
)


def find_parents(tracks: Array, starts: Array, ends: Array) -> Array:
    """Returns each event's nearest earlier one that is still open, or ABSENT.

    The events must be sorted by track and start.
    """
    parents = np.arange(-1, len(starts) - 1)
    parents[1:][tracks[1:] != tracks[:-1]] = ABSENT
    unsettled = np.flatnonzero(parents != ABSENT)
    while len(unsettled):
        # Whatever a closed candidate had already skipped is closed too, so the jumps double in length.
        unsettled = unsettled[ends[parents[unsettled]] <= starts[unsettled]]
        parents[unsettled] = parents[parents[unsettled]]
        unsettled = unsettled[parents[unsettled] != ABSENT]
    return parents


def _enclosing(parents: Array, is_wanted: Array, rows: Array) -> Array:
    """Returns the nearest wanted ancestor of each row."""
    found: Array = np.where(rows == ABSENT, ABSENT, parents[rows])
    unsettled = np.flatnonzero(found != ABSENT)
    while len(unsettled := unsettled[~is_wanted[found[unsettled]]]):
        found[unsettled] = parents[found[unsettled]]
        unsettled = unsettled[found[unsettled] != ABSENT]
    return found


class HostSweep:
    """Takes chunks of events in order of start. One that outlasts its chunk is carried into the next."""

    def __init__(
        self, rank: int, vocabulary: Vocabulary, steps: StepTimes, table: TableWriter, scratch: Path
    ) -> None:
        self._rank, self._vocabulary, self._steps, self._table = rank, vocabulary, steps, table
        self._open = np.empty(0, EVENT)
        self._open_children_ns = np.empty(0, np.int64)
        self._tids = vocabulary.track_names(1)
        self._shapes = [detail.shapes for detail in vocabulary.details]
        self._flops = np.array([*(detail.flops or ABSENT for detail in vocabulary.details), ABSENT])
        self.coverage = Coverage(["compute", "communication", "data loading"], steps)
        self.by_label = Totals(len(vocabulary.names))
        self.by_detail = Totals(len(vocabulary.details))
        self.launches = SortedRuns(scratch / "launches.runs", LAUNCH, "correlation")
        self.collectives: list[Array] = []
        self.transfer_calls: list[Array] = []
        self.outline = Outline(EVENT, scratch)
        self.call_times = CallTimes(steps, vocabulary)
        self.python_times = PythonTimes(steps, vocabulary)

    def add(self, events: Array, roles: Array, until_ns: int) -> None:
        on_host = ~has(roles, Role.DEVICE)
        masks = [on_host & has(roles, role) for role in (Role.COMPUTE, Role.COMMUNICATION, Role.DATA_LOADING)]
        self.coverage.add(events["start"], events["end"], masks, until_ns)
        self.collectives.append(select(events, masks[1]))
        self.python_times.add(events, roles)

        calls = join(
            [self._open, select(events, has(roles, Role.OPERATOR | Role.ANNOTATION | Role.LAUNCH))], EVENT
        )
        roles = self._vocabulary.roles(calls["label"])
        # With whole microseconds a launch can have its operator's very times, and is then the inner one.
        order = np.lexsort((has(roles, Role.LAUNCH), -calls["end"], calls["start"], calls["track"]))
        is_new = order >= len(self._open)
        children_ns = np.append(self._open_children_ns, np.zeros(len(calls) - len(self._open), np.int64))[
            order
        ]
        calls, roles = select(calls, order), roles[order]
        starts, ends = calls["start"], calls["end"]

        parents = find_parents(calls["track"], starts, ends)
        children = np.flatnonzero(is_new & (parents != ABSENT))
        inside_ns = np.minimum(ends[children], ends[parents[children]]) - starts[children]
        children_ns += sum_by(parents[children], inside_ns, len(calls))
        self._note_launches(calls, roles, parents, is_new)
        self._note_outline(calls, roles, parents, is_new)
        asks = select(calls, is_new & has(roles, Role.ISSUE | Role.COLLECTIVE_CALL))
        if len(asks):
            self.transfer_calls.append(transfer_calls(asks, self._vocabulary))

        is_open = ends > until_ns
        self._open, self._open_children_ns = select(calls, is_open), children_ns[is_open]
        is_done = ~is_open & ~has(roles, Role.LAUNCH)
        self._record(select(calls, is_done), roles[is_done], children_ns[is_done])

    def _note_outline(self, calls: Array, roles: Array, parents: Array, is_new: Array) -> None:
        is_work = has(roles, Role.WORK)
        is_kept = is_new & has(roles, _IN_OUTLINE)
        rows = np.flatnonzero(is_kept & is_work)
        is_kept[rows[_enclosing(parents, is_work, rows) != ABSENT]] = False
        self.outline.add(select(calls, is_kept))

    def _note_launches(self, calls: Array, roles: Array, parents: Array, is_new: Array) -> None:
        rows = np.flatnonzero(is_new & has(roles, Role.LAUNCH) & (calls["correlation"] != ABSENT))
        launches = np.empty(len(rows), LAUNCH)
        for field in ("correlation", "start", "end", "label"):
            launches[field] = calls[field][rows]
        arithmetic = _enclosing(parents, has(roles, Role.ARITHMETIC), rows)
        call = _enclosing(parents, has(roles, Role.COLLECTIVE_CALL), rows)
        for field, source, found in [
            ("operator", "label", _enclosing(parents, has(roles, Role.OPERATOR), rows)),
            ("arithmetic", "detail", arithmetic),
            ("arithmetic_start", "start", arithmetic),
            ("call", "detail", call),
            ("outer_call", "detail", _enclosing(parents, has(roles, Role.COLLECTIVE_CALL), call)),
        ]:
            launches[field] = np.where(found == ABSENT, ABSENT, calls[source][found])
        self.launches.add(launches)

    def _record(self, calls: Array, roles: Array, children_ns: Array) -> None:
        durations_ns = calls["end"] - calls["start"]
        self_ns = np.maximum(durations_ns - children_ns, 0)
        self.by_label.add(calls["label"], durations_ns, self_ns)
        self.call_times.add(calls, self_ns)
        is_arithmetic = has(roles, Role.ARITHMETIC)
        self.by_detail.add(calls["detail"][is_arithmetic], durations_ns[is_arithmetic])
        self._table.write(
            rank=np.full(len(calls), self._rank),
            category=Text(calls["label"], self._vocabulary.categories),
            name=Text(calls["label"], self._vocabulary.names),
            tid=Text(calls["track"], self._tids),
            start_ns=calls["start"],
            duration_ns=durations_ns,
            self_ns=self_ns,
            step=self._steps.number_at(calls["start"]),
            input_shapes=Text(calls["detail"], self._shapes),
            flops=self._flops[calls["detail"]],
        )
