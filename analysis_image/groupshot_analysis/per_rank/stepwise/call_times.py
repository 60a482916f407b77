"""The host's time in each operator and annotation, step by step, so that replicas can be compared by name."""

import numpy as np

from groupshot_analysis.arrays import ABSENT, EVENT, Array, covered_between, join, select, sum_by
from groupshot_analysis.per_rank.decoding.vocabulary import Role, Vocabulary, has
from groupshot_analysis.per_rank.steps import StepTimes
from groupshot_analysis.per_rank.stepwise.batches import StepBatch
from groupshot_analysis.per_rank.stepwise.phases import INPUT
from groupshot_analysis.summary import CallTime

MAX_NAMES = 48
_LONG_NS = 500_000
_MAX_CELLS = 1 << 18
_CELL = np.dtype([(name, "i8") for name in ("track", "label", "step", "calls", "self_ns")])


class CallTimes:
    def __init__(self, steps: StepTimes, vocabulary: Vocabulary) -> None:
        starts, ends = steps.starts[steps.num_warm_up :], steps.ends[steps.num_warm_up :]
        self._steps = StepTimes(None, np.arange(len(starts)), starts, ends)
        self._vocabulary = vocabulary
        self._parts: list[Array] = []
        self._long_calls: list[Array] = []
        self._gpu_idle_ns: Array | None = None
        self._between_steps_ns = np.zeros(len(vocabulary.names), np.int64)

    def add(self, calls: Array, self_ns: Array) -> None:
        self._long_calls.append(select(calls, self_ns >= _LONG_NS))
        cells = np.ones(len(calls), _CELL)
        cells["track"], cells["label"], cells["self_ns"] = calls["track"], calls["label"], self_ns
        cells["step"] = self._steps.number_at(calls["start"])
        self._parts.append(self._summed(cells[cells["step"] != ABSENT]))
        if sum(map(len, self._parts[1:])) > _MAX_CELLS:
            self._parts = [self._summed(np.concatenate(self._parts))]

    def note_gpu(self, batch: StepBatch) -> None:
        """Adds up the GPU's idle time during the long calls of these steps, and their time between steps."""
        kernels = select(batch.kernels, has(self._vocabulary.roles(batch.kernels["label"]), Role.COMPUTE))
        if not len(kernels):
            return
        self._long_calls = [join(self._long_calls, EVENT)]
        calls = select(self._long_calls[0], batch.steps.number_at(self._long_calls[0]["start"]) != ABSENT)
        busy_ns = covered_between(kernels["start"], kernels["end"], calls["start"], calls["end"])
        idle_ns = sum_by(calls["label"], calls["end"] - calls["start"] - busy_ns, len(self._vocabulary.names))
        self._gpu_idle_ns = idle_ns if self._gpu_idle_ns is None else self._gpu_idle_ns + idle_ns
        in_input_ns = batch.phases.time_in(INPUT, calls["start"], calls["end"])
        self._between_steps_ns += sum_by(calls["label"], in_input_ns, len(self._vocabulary.names))

    def _summed(self, cells: Array) -> Array:
        keys = (cells["track"] * len(self._vocabulary.names) + cells["label"]) * len(self._steps.starts)
        _, firsts, places = np.unique(keys + cells["step"], return_index=True, return_inverse=True)
        sums: Array = cells[firsts]
        for field in ("calls", "self_ns"):
            sums[field] = sum_by(places, cells[field], len(sums))
        return sums

    def largest(self, tracks: Array, limit: int = MAX_NAMES) -> list[CallTime]:
        """Returns those with the most self time in a typical step, on these threads or, with none, on all."""
        cells, num_steps = np.concatenate([np.empty(0, _CELL), *self._parts]), len(self._steps.starts)
        is_kept = ~has(self._vocabulary.roles(cells["label"]), Role.WAIT | Role.DATA_LOADING)
        cells = cells[is_kept & (np.isin(cells["track"], tracks) | (not len(tracks)))]
        labels, places, counts = np.unique(cells["label"], return_inverse=True, return_counts=True)
        is_usual = 2 * counts > num_steps
        cells, places = cells[is_usual[places]], (np.cumsum(is_usual) - 1)[places[is_usual[places]]]
        labels = labels[is_usual]
        calls, times_ns = (
            np.sort(
                sum_by(places * num_steps + cells["step"], cells[field], len(labels) * num_steps).reshape(
                    len(labels), num_steps
                )
            )
            for field in ("calls", "self_ns")
        )
        if not len(labels):
            return []
        quartile, median = (num_steps - 1) // 4, (num_steps - 1) // 2
        roles = self._vocabulary.roles(labels)
        return [
            CallTime(
                self._vocabulary.names[labels[row]],
                bool(roles[row] & Role.OPERATOR),
                int(calls[row, median]),
                int(times_ns[row, quartile]),
                int(times_ns[row, median]),
                None if self._gpu_idle_ns is None else int(self._gpu_idle_ns[labels[row]]) // num_steps,
                int(self._between_steps_ns[labels[row]]) // num_steps,
            )
            for row in np.argsort(-times_ns[:, median], kind="stable")[:limit].tolist()
        ]
