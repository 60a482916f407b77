"""A job on CPUs whose faults are known: its traces, records and links, as a capture holds them."""

import gzip
import io
import random

import msgspec
from msgspec.structs import replace

from groupshot_analysis.importing.importer import import_traces
from groupshot_analysis.pipeline.analyze import analyze_capture
from groupshot_core.formats.layout import MANIFEST
from groupshot_core.formats.target import StoredFile
from groupshot_core.formats.telemetry_archive import ProcessRow, StepRow, TelemetryArchive
from groupshot_core.store import fingerprint_of, open_store
from tests.support.made_traces import span, write_job

WINDOW_START_US = 60_000_000
_LAYERS = 4
_LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def cpu_job(num_ranks=4, num_steps=16, faults=None, preempted=0.0, transfer_us=1000, seed=0, **style):
    """A step of 15 ms. `faults` has each faulty rank's options for `_Rank.step`, or a function of the step.

    `preempted` is the chance that the scheduler takes the core away during an operator, for all or by rank.
    """
    chance, now = random.Random(seed), WINDOW_START_US
    odds = preempted if isinstance(preempted, dict) else dict.fromkeys(range(num_ranks), preempted)
    ranks = [_Rank(chance, odds.get(rank, 0), **style) for rank in range(num_ranks)]
    for step in range(num_steps + 1):
        for number, rank in enumerate(ranks):
            fault = (faults or {}).get(number, {})
            rank.now = max(rank.now, now)
            rank.step(**(fault(step) if callable(fault) else fault))
        now = max(rank.now for rank in ranks) + transfer_us
        for number, rank in enumerate(ranks):
            sized = {"Input_Dims": [[250_000]], "Input_type": ["float"]}
            rank.events.append(
                span("user_annotation", "gloo:all_reduce", rank.now, now - rank.now, 2, **sized)
            )
            fault = (faults or {}).get(number, {})
            rank.update(now, 1 if callable(fault) else fault.get("slower", 1))
    return [rank.events for rank in ranks]


class _Rank:
    def __init__(self, chance, preempted, loader=True, optimizer=True, shapes=False):
        self.events, self.now = [], 0
        self._chance, self._preempted = chance, preempted
        self._loader, self._optimizer, self._shapes = loader, optimizer, shapes

    def _run(self, name, time_us, **args):
        time_us += 4000 * (self._chance.random() < self._preempted)
        self.events.append(span("cpu_op", name, self.now, time_us, **args))
        self.now += time_us + 10

    def step(self, load_us=0, pause_us=0, save_us=0, sleep_us=0, matmuls=0, batch=1, slower=1, stack=()):
        """`stack` has the Python functions, from the outermost in, that the loading or the pause is in."""
        for depth, name in enumerate(stack):
            self.events.append(
                span("python_function", name, self.now + depth, 300 + load_us + pause_us - 2 * depth)
            )
        for _ in range(3 if save_us else 0):
            self._run("aten::detach", 2)
        self.now += pause_us + save_us
        if self._loader:
            self.events.append(span("user_annotation", _LOADER, self.now, 300 + load_us))
        self.now += 310 + load_us
        sized = (
            {"Input_Dims": [[64 * batch, 128], [128, 128]], "Input_type": ["float"] * 2}
            if self._shapes
            else {}
        )
        for layer in range(_LAYERS):
            if layer == 2:
                self.now += sleep_us
                for _ in range(matmuls):
                    self._run("aten::matmul", 1000)
            self._run("aten::mm", 1000 * batch * slower, **sized)
        for _ in range(_LAYERS):
            began = self.now
            self.now += 5
            self._run("aten::mm", 2000 * batch * slower, **sized)
            self.events.append(
                span(
                    "cpu_op", "autograd::engine::evaluate_function: MmBackward0", began, self.now - began - 5
                )
            )

    def update(self, now, slower):
        self.now = now + 10
        self._run("aten::add_", 1000 * slower)
        if self._optimizer:
            self.events.append(span("user_annotation", "Optimizer.step#SGD.step", now + 5, self.now - now))


def records(step=lambda number, time_s: {}, sample=lambda time_s: {}):
    """A minute of 20 ms steps, to the window's end. `step` gives a step's `extra_ms` and other fields."""
    steps, time_ms = [], 0
    while time_ms < WINDOW_START_US / 1000 + 1000:
        fields = {
            "data_ms": 0.3,
            "forward_ms": 4,
            "backward_ms": 14,
            "optimizer_ms": 1,
            "gc_ms": 0,
            "cpu_ms": 14,
        }
        fields |= {"input_elements": 8192} | step(len(steps), time_ms / 1000)
        duration_ms = 20 + fields.pop("extra_ms", 0)
        time_ms += duration_ms
        steps.append(
            StepRow(step_id=len(steps), end_ns=int(time_ms * 1e6), duration_ms=duration_ms, **fields)
        )
    usual = {"throttled_s": 0, "rss_bytes": 500_000_000, "written_bytes": 0}
    samples = [ProcessRow(time_ns=time_s * 10**9, **usual | sample(time_s)) for time_s in range(63)]
    return TelemetryArchive(steps=steps, process=samples)


def captured(scratch, job, archives=None, dumps=None, **fields):
    """`archives` and `dumps` are by rank. `fields` give a field of each target from its rank."""
    store = open_store(str(scratch / "store"))
    capture, manifest, _ = import_traces(write_job(scratch / "traces", job, baseTimeNanoseconds=0), store)

    def stored(key, value):
        capture.write(key, data := gzip.compress(msgspec.json.encode(value), 1))
        return StoredFile(key, *fingerprint_of(io.BytesIO(data)), "application/gzip")

    targets = [
        replace(
            target,
            records=archives and stored(f"records/{rank}.json.gz", archives.get(rank) or records()),
            flight_recorder=dumps and stored(f"flight/{rank}.json.gz", {"format_version": 1, **dumps[rank]}),
            **{name: of(rank) for name, of in fields.items()},
        )
        for rank, target in enumerate(manifest.targets)
    ]
    capture.write_json(MANIFEST, replace(manifest, targets=targets))
    return capture


def said(scratch, *arguments, **options):
    findings = analyze_capture(captured(scratch, *arguments, **options)).findings
    return [(finding.cause, finding.ranks) for finding in findings]
