"""The results of an analysis, and where they are stored. This module imports nothing heavy."""

import hashlib
import itertools
from datetime import datetime
from typing import ClassVar, Literal

import msgspec

from groupshot_analysis.units import duration_us, rate
from groupshot_core.formats.findings import CostlyLine, Finding, StepPart
from groupshot_core.store import Store
from groupshot_core.text import name_ranks

RULES_VERSION = "6"  # raise it when the same traces would give another result
MARKER = "analysis.json"  # written last: a folder without it is not an analysis
REPORT = "report.html"

_MAX_PLACES = 3

Cell = str | int | float | None


class AnalysisOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    hta: bool = False

    @property
    def folder(self) -> str:
        digest = hashlib.sha256(msgspec.json.encode(self)).hexdigest()
        return f"analyses/{RULES_VERSION}-{digest[:8]}"


class RankRow(msgspec.Struct, frozen=True, kw_only=True):
    """One rank's figures over its whole window. None means not available."""

    rank: int
    node: str | None
    pod: str | None
    device: str | None
    start_ns: int  # Unix time on the rank's own clock
    base_time_ns: int  # added to the times in its trace, gives Unix time
    clock_offset_ns: int  # subtract it to put the ranks on one clock
    window_us: float
    num_events: int
    num_steps: int
    step_us: float | None  # the median
    idle_us: float | None
    compute_us: float | None
    non_compute_us: float | None
    kernel_us: float | None
    overlap_pct: float | None
    cpu_compute_us: float | None
    data_loading_us: float | None
    communication_us: float | None
    wait_us: float | None
    transfer_us: float | None
    peak_memory_bytes: int | None


class WaitedFor(msgspec.Struct, frozen=True, kw_only=True):
    """Ranks that reach their collectives after the others, step after step."""

    ranks: list[int]
    peers: list[int]  # those that wait for them
    share_pct: float  # of the time observed, by which they trail their peers
    delay_per_step_us: float
    num_late_steps: int
    num_steps: int
    unit: Literal["step", "stretch"]  # a trace with no steps is judged in stretches of collectives


class CaptureCost(msgspec.Struct, frozen=True, kw_only=True):
    """What the capture cost the job, as the median step of the median rank. None means not observed."""

    step_before_ms: float | None
    step_during_ms: float | None
    step_after_ms: float | None
    longest_pause_ms: float | None  # on any rank

    def __str__(self) -> str:
        before, during, after, pause = (
            "not observed" if time_ms is None else duration_us(1000 * time_ms)
            for time_ms in msgspec.structs.astuple(self)
        )
        return (
            f"A step before the capture: {before}; during: {during}; after: {after}. Longest pause: {pause}."
        )


class Mesh(msgspec.Struct, frozen=True, kw_only=True):
    """The job's groups of ranks, by what they share out."""

    data: list[list[int]] = []
    tensor: list[list[int]] = []
    pipeline: list[list[int]] = []  # each in the order of its stages
    expert: list[list[int]] = []

    @property
    def stages(self) -> list[list[int]]:
        stages = itertools.zip_longest(*self.pipeline)
        return [sorted(rank for rank in stage if rank is not None) for stage in stages]

    def __str__(self) -> str:
        sizes = {
            axis: "/".join(map(str, sorted({len(ranks) for ranks in groups})))
            for axis, groups in msgspec.structs.asdict(self).items()
        }
        return " × ".join(f"{axis} {size}" for axis, size in sizes.items() if size)


class PathPart(msgspec.Struct, frozen=True):
    """A step's critical time in one phase on one rank or, with no rank, in one kind of transfer."""

    rank: int | None
    what: str
    ms: float
    share: float

    def __str__(self) -> str:
        return f"{self.what} transfers" if self.rank is None else f"{self.what} on rank {self.rank}"


class Replay(msgspec.Struct, frozen=True):
    """The steps, replayed through the dependencies between the ranks."""

    num_steps: int
    step_ms: float  # as observed, on the GPUs if the job has any
    replayed_ms: float | None  # with nothing changed
    is_accurate: bool  # if not, the rest is empty
    saved_pct: dict[str, float] = {}  # of a step, by the one thing that was changed
    bubble_pct: float | None = None  # in which the pipeline's schedule leaves a rank idle, with all work even
    critical_path: list[PathPart] = []  # the longest parts

    def sentences(self) -> list[str]:
        if self.replayed_ms is None or not self.is_accurate:
            return []
        saved = [f"{share:.0f}% with {change}" for change, share in self.saved_pct.items() if share >= 1]
        path = ", ".join(f"{part.share:.0%} {part}" for part in self.critical_path[:_MAX_PLACES])
        return [
            f"Unchanged, it is within {abs(self.replayed_ms / self.step_ms - 1):.1%} of the real step.",
            *([f"A step would be shorter by {', '.join(saved)}."] if saved else []),
            *([f"The schedule's bubble is {self.bubble_pct:.0f}%."] if self.bubble_pct is not None else []),
            f"The critical path is {path}.",
        ]


class Throughput(msgspec.Struct, frozen=True, kw_only=True):
    """The arithmetic of matrix products, convolutions and attention, on a mean rank."""

    flops_per_s: float  # over the whole window
    busy_flops_per_s: float  # while those operators run
    dtype: str | None  # with the most arithmetic
    peak_flops_per_s: float | None  # of the GPU for that type, if it is known

    def __str__(self) -> str:
        def with_share(flops_per_s: float) -> str:
            peak = self.peak_flops_per_s
            return rate(flops_per_s, 1e9, "FLOP") + (f" ({flops_per_s / peak:.1%} of peak)" if peak else "")

        text = (
            f"{with_share(self.flops_per_s)} a rank over the window, and {with_share(self.busy_flops_per_s)} "
            "inside matrix products, convolutions and attention."
        )
        peak = rate(self.peak_flops_per_s, 1e9, "FLOP")
        return text + (f" The GPU's peak for {self.dtype} is {peak}." if self.peak_flops_per_s else "")


class Change(msgspec.Struct, frozen=True):
    """How one time in a typical step differs between two captures."""

    name: str
    before_us: float
    after_us: float
    change_us: float
    ranks: list[int] = []  # where it changed, if not on all

    HEADERS: ClassVar = (">before", ">after", ">change", "on")

    def cells(self) -> list[str]:
        change = f"{'+' * (self.change_us > 0)}{duration_us(self.change_us)}"
        where = name_ranks(self.ranks) if self.ranks else "all ranks"
        return [self.name, duration_us(self.before_us), duration_us(self.after_us), change, where]


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """What changed between two captures. Each list has the largest change first."""

    before: str  # capture ids
    after: str
    verdict: str
    regressed: bool
    step: Change | None
    ranks: list[Change]  # the part of a step that the rank does not spend waiting for others
    phases: list[Change]
    modules: list[Change]
    operators: list[Change]
    kernels: list[Change]
    new_findings: list[Finding]
    gone_findings: list[Finding]
    notes: list[str]
    lines: list[Change] = []  # of the user's code, from the records

    def tables(self) -> list[tuple[str, list[Change]]]:
        """Returns the lists that have rows, with their titles."""
        titles = ("rank's own time", "line", "phase", "module", "operator", "kernel")
        lists = (self.ranks, self.lines, self.phases, self.modules, self.operators, self.kernels)
        return [table for table in zip(titles, lists, strict=True) if table[1]]


class Hotspot(msgspec.Struct, frozen=True):
    """An operator's self time or a kernel's time, summed over the ranks."""

    name: str
    calls: int
    total_us: float
    share_pct: float


class HtaTable(msgspec.Struct, frozen=True):
    """One of HolisticTraceAnalysis's results: either rows, or the reason why there are none."""

    title: str
    columns: list[str] = []
    rows: list[list[Cell]] = []
    error: str | None = None


class Analysis(msgspec.Struct, frozen=True, kw_only=True):
    format_version: Literal[1] = 1
    capture_id: str
    manifest_sha256: str
    rules_version: str
    options: AnalysisOptions
    folder: str  # relative to the manifest
    analyzed_at: datetime
    report_uri: str
    verdict: str
    waited_for: WaitedFor | None
    findings: list[Finding]
    ranks: list[RankRow]
    unreadable: dict[int, str]  # rank: why its stored trace could not be analysed
    top_operators: list[Hotspot]
    top_kernels: list[Hotspot]
    notes: list[str]
    hta: list[HtaTable] | None
    unjudged: list[str] = []  # what the evidence was missing for, and which capture would have it
    cost: CaptureCost | None = None
    since_previous: Comparison | None = None  # of a scheduled capture, with the job's last one
    breakdown: list[StepPart] = []
    breakdown_is_of_step: bool = True  # else there are no steps, and it is of a stretch of time
    lines: list[CostlyLine] = []
    covered: dict[
        str, float
    ] = {}  # the window's shares of training, evaluation, checkpoint, compile, startup
    mesh: Mesh = Mesh()
    replay: Replay | None = None  # it takes every rank, and a whole step
    throughput: Throughput | None = None  # it takes shapes
    versions: dict[str, list[str]] = {}  # that the traces name, such as NCCL's. Ranks may differ.

    def marked_ranks(self) -> set[int]:
        """Returns the ranks that a finding singles out, or else those that are waited for."""
        named = [finding.ranks for finding in self.findings if len(finding.ranks) < len(self.ranks)]
        return set[int]().union(*named) or set(self.waited_for.ranks if self.waited_for else [])


def describe(finding: Finding) -> str:
    """Returns a finding's cause, place and cost in one line."""
    places = [
        f"{kind}{'s' * (len(names) > 1)} {', '.join(names[:_MAX_PLACES])}{', …' * (len(names) > _MAX_PLACES)}"
        for kind, names in [("pod", finding.pods), ("node", finding.nodes)]
        if names
    ]
    text = f"{finding.cause} on {name_ranks(finding.ranks)}" if finding.ranks else finding.cause
    text += f" ({'; '.join(places)})" if places else ""
    text += f", {finding.lost_pct:.0f}% of step time" if finding.lost_pct else ""
    return text + ("" if finding.since_step is None else f", since step {finding.since_step:,}")


def rank_key(folder: str, rank: int, name: str) -> str:
    return f"{folder}/ranks/{rank}/{name}"


def read_analysis(capture: Store, folder: str) -> Analysis | None:
    analysis = capture.read_json_if_present(f"{folder}/{MARKER}", Analysis)
    if analysis is None:
        return None
    # The capture may have been copied since.
    return msgspec.structs.replace(analysis, folder=folder, report_uri=capture.uri_of(f"{folder}/{REPORT}"))


def latest_analysis(capture: Store) -> Analysis | None:
    """Returns the newest committed analysis, as stored. It does not check the traces again."""
    found = (read_analysis(capture, f"analyses/{name}") for name in capture.folders("analyses"))
    return max(filter(None, found), key=lambda analysis: analysis.analyzed_at, default=None)
