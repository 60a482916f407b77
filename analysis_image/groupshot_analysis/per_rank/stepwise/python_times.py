"""The time under each Python function in a step, from a trace that was recorded with stacks."""

import re

import numpy as np
from msgspec.structs import replace

from groupshot_analysis.arrays import Array, select
from groupshot_analysis.per_rank.decoding.vocabulary import Role, Vocabulary, has
from groupshot_analysis.per_rank.steps import StepTimes
from groupshot_analysis.per_rank.stepwise.batches import StepBatch
from groupshot_analysis.per_rank.stepwise.call_times import CallTimes
from groupshot_analysis.summary import CallTime

MAX_FUNCTIONS = 128
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # in a built-in method's name, and different on each rank


class PythonTimes:
    """Takes chunks of events in order of start. A function's time includes all that it calls."""

    def __init__(self, steps: StepTimes, vocabulary: Vocabulary) -> None:
        self._times = CallTimes(steps, vocabulary)
        self._num_labels = len(vocabulary.names)
        self._first_label_of_function = labels = np.arange(self._num_labels)
        firsts: dict[str, int] = {}
        for label in np.flatnonzero(has(vocabulary.roles(labels), Role.PYTHON)).tolist():
            labels[label] = firsts.setdefault(_ADDRESS.sub("", vocabulary.names[label]), label)
        self._running_until_ns: dict[int, int] = {}  # by thread and function

    def add(self, events: Array, roles: Array) -> None:
        calls = select(events, has(roles, Role.PYTHON))
        if len(calls):
            calls["label"] = self._first_label_of_function[calls["label"]]
            calls = select(calls, self._outermost_rows(calls))
            self._times.add(calls, calls["end"] - calls["start"])

    def _outermost_rows(self, calls: Array) -> Array:
        """Leaves out the calls inside another call of the same function, which would count twice."""
        keys = calls["track"].astype(np.int64) * self._num_labels + calls["label"]
        order = np.lexsort((-calls["end"], calls["start"], keys))
        distinct, firsts = np.unique(keys[order], return_index=True)
        kept = []
        for key, rows in zip(distinct.tolist(), np.split(order, firsts[1:]), strict=True):
            ends_ns = np.append(self._running_until_ns.get(key, -(2**62)), calls["end"][rows])
            running_until_ns = np.maximum.accumulate(ends_ns)
            kept.append(rows[calls["end"][rows] > running_until_ns[:-1]])
            self._running_until_ns[key] = int(running_until_ns[-1])
        return np.concatenate(kept)

    def note_gpu(self, batch: StepBatch) -> None:
        if self._running_until_ns:
            self._times.note_gpu(batch)

    def largest(self, tracks: Array) -> list[CallTime]:
        """Returns the functions with the most time on these threads, so callers come before their callees."""
        return [
            replace(call, name=_ADDRESS.sub("", call.name))
            for call in self._times.largest(tracks, MAX_FUNCTIONS)
        ]
