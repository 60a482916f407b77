"""What the map keeps of one rank: all that the reduce and its rules may use. Times are exact nanoseconds."""

from typing import Literal

import msgspec

from groupshot_core.formats.digest import RankDigest

PHASES = INPUT, FORWARD, BACKWARD, OPTIMIZER = ("input", "forward", "backward", "optimizer")
BLOCKED = "blocked"
POINT_TO_POINT = {"send", "recv", "send_recv"}
RESIDENT = "resident memory"

SUMMARY = "summary.json"  # a rank's last file, so its presence means that the others are stored
COLLECTIVES = "collectives.npy"
LANE = "lane.npy"


class Timed(msgspec.Struct, frozen=True, array_like=True):
    """All calls of one operator, annotation or kernel."""

    name: str
    kind: str
    calls: int
    total_ns: int
    self_ns: int


class Breakdown(msgspec.Struct, frozen=True, kw_only=True):
    """Time by activity. Each is a union of intervals, so work on several streams or threads counts once."""

    span_ns: int
    busy_ns: int
    compute_ns: int
    communication_ns: int
    overlap_ns: int  # of compute and communication
    by_activity_ns: dict[str, int]  # by the exact set of kinds that were active


class StreamFigures(msgspec.Struct, kw_only=True):
    device: str
    stream: int
    kernels: int = 0
    host_wait_ns: int = 0
    kernel_wait_ns: int = 0
    other_idle_ns: int = 0
    launches: int = 0  # kernels whose launch is in the trace; the figures below are over these
    launch_delay_total_ns: int = 0
    launch_delay_max_ns: int = 0
    queue_depth_total: int = 0
    queue_depth_max: int = 0


class Copies(msgspec.Struct, frozen=True):
    name: str
    calls: int
    size_bytes: int
    total_ns: int


class Arithmetic(msgspec.Struct, frozen=True):
    """A matrix product or convolution of one shape. Its time is its kernels', where the rank has a GPU."""

    name: str
    shapes: str
    dtype: str | None
    calls: int
    flops: int  # of all the calls
    total_ns: int


class Step(msgspec.Struct, frozen=True, array_like=True):
    number: int
    start_ns: int
    duration_ns: int
    compute_ns: int
    communication_ns: int
    exposed_communication_ns: int
    data_loading_ns: int


class Series(msgspec.Struct, frozen=True):
    """The collectives of one operation in one process group."""

    operation: str
    group: str | None = None
    group_size: int | None = None
    group_ranks: str | None = None
    group_description: str | None = None


class MemoryCurve(msgspec.Struct, frozen=True):
    device: str
    peak_bytes: int
    is_relative: bool  # counted from the start of the trace, not from an empty allocator
    points: list[tuple[int, int]]  # a time, and the most that was allocated around it


class PhaseTimes(msgspec.Struct, frozen=True, array_like=True):
    """One phase of a typical step. On a GPU's rank, the host's time counts only while the GPU is idle."""

    calls: int = 0  # of outermost operators
    operators_ns: int = 0
    outside_ns: int = 0  # in no operator and no collective: Python, a sleep, a read
    kernels: float = 0  # compute kernels that it launched, and their time
    kernels_ns: int = 0
    mean_ns: int = 0  # all three times, as a mean over the steps and not as a typical one

    @property
    def total_ns(self) -> int:
        return self.operators_ns + self.outside_ns + self.kernels_ns


class Site(msgspec.Struct, frozen=True, array_like=True):
    """An outermost operator in one phase of a typical step."""

    phase: str
    name: str
    calls: int
    time_ns: int


class CallTime(msgspec.Struct, frozen=True, array_like=True):
    """The host's time in all calls of one name in a step. For an operator or annotation it is self time."""

    name: str
    is_operator: bool
    calls: int
    low_ns: int  # the lower quartile of the steps
    median_ns: int
    gpu_idle_ns: int | None  # during its long calls, in a mean step
    between_steps_ns: int = 0  # of those calls, on a rank with a GPU


class Pause(msgspec.Struct, frozen=True, array_like=True):
    """Time outside operators, at one place in a step."""

    phase: str
    before: str  # the operator that ends it
    call: int  # which of that operator's calls in the phase, from 1
    time_ns: int


class GpuIdle(msgspec.Struct, frozen=True, kw_only=True):
    """The GPU's idle time in a mean step, by its cause."""

    input_ns: int  # the host was between steps
    sync_ns: int  # the host had just waited for the GPU to drain
    optimizer_ns: int  # the host was launching the optimizer's kernels
    launch_ns: int  # the host was launching any others
    other_ns: int
    syncs: float  # of those that left it idle
    sync_operator: str | None  # around the costliest of them
    median_kernel_ns: int


class StepProfile(msgspec.Struct, frozen=True, kw_only=True):
    """A rank's typical step, with the scheduler's noise taken out: see per_rank/stepwise/profile.py."""

    num_steps: int
    step_ns: int  # the mean
    blocked_ns: int  # in a collective, a send or a receive with nothing else running; also a mean
    phases: dict[str, PhaseTimes]
    sites: list[Site]  # the largest, here and in the next
    pauses: list[Pause]
    parts_ns: dict[str, int] = {}  # each moment of a mean step, given to one phase or to BLOCKED
    input_ns: list[int]  # in each step, as is the next
    kernels_ns: list[int]
    loader_ns: int | None  # the part of the typical input phase that a DataLoader spent outside operators
    saves_ns: list[int]  # pauses between steps that directly follow a `state_dict()`
    gpu_idle: GpuIdle | None
    role: str = ""  # only the first release sets it


class Precision(msgspec.Struct, frozen=True, array_like=True):
    """The time of matrix and convolution kernels over the window, by the type that their names give."""

    full_ns: int  # float32 and TF32
    tf32_ns: int
    reduced_ns: int  # 16 bits or fewer


class Stall(msgspec.Struct, frozen=True, array_like=True):
    """Time that one step lost."""

    end_ns: int
    lost_ns: int
    written_bytes: int = 0


class Level(msgspec.Struct, frozen=True):
    """The memory in use over the recent past, reduced to a few points."""

    name: str
    limit_bytes: int | None
    points: list[tuple[int, int]]  # until the window's end


class History(msgspec.Struct, frozen=True, kw_only=True):
    """What is kept of the always-on records. "Recent" is the window, or a little more if it is short."""

    step_before_ns: int | None = None  # medians
    step_during_ns: int | None = None
    step_after_ns: int | None = None
    phases_ns: dict[str, int] = {}  # lower quartiles of the recent steps; input is the DataLoader alone
    cpu_ns: int | None = None  # that the training thread ran: a mean of the recent steps, as is the next
    input_elements: float | None = None
    few_input_elements: float | None = None  # their lower quartile
    written_bytes_per_s: float | None = None  # as the window closed
    times_collections: bool = False  # whether garbage collections were timed
    modules_ns: dict[str, int] = {}  # by "<module> <operation>", the median of its last samples
    throttled_share: float | None = None  # of the recent time, as is the next
    core_wait_share: float | None = None
    cpu_limit_cores: float | None = None
    collections: list[Stall] = []  # the latest garbage collections that were long
    stalls: list[Stall] = []  # the latest long pauses outside all phases, with something written
    loader_stalls: list[Stall] = []
    until_ns: int = 0  # steps were searched for these until then
    writes_until_ns: int = 0  # and writes are known until then
    levels: list[Level] = []


class Link(msgspec.Struct, frozen=True):
    """A TCP connection, as the worker's kernel had measured it when the window closed."""

    local: str
    peer: str
    rtt_us: int
    min_rtt_us: int
    delivery_bytes_per_s: int
    sent_bytes: int
    retransmits: int
    new_sent_bytes: int = 0  # since the capture began
    new_sending_us: int = 0  # in which those were on their way


class RankSummary(msgspec.Struct, frozen=True, kw_only=True):
    format_version: Literal[1] = 1
    rank: int
    trace_sha256: str = ""
    error: str | None = None  # the trace could not be read, and the rest is empty
    device: str | None = None
    host: str | None = None
    start_ns: int = 0  # Unix time on the rank's own clock
    end_ns: int = 0
    base_time_ns: int = 0
    num_events: int = 0
    repairs: dict[str, int] = {}
    notes: list[str] = []
    gpu: Breakdown | None = None
    cpu: Breakdown | None = None
    data_loading_ns: int | None = None
    operator_calls: int = 0
    operator_self_ns: int = 0
    kernel_total_ns: int = 0
    operators: list[Timed] = []  # the largest only, here and in the next two
    annotations: list[Timed] = []
    kernels: list[Timed] = []
    streams: list[StreamFigures] = []
    copies: list[Copies] = []
    arithmetic: list[Arithmetic] = []
    total_flops: int | None = None
    steps_from: str | None = None  # "markers", or the event that they were inferred from
    steps: list[Step] = []
    num_warm_up: int = 0  # the first steps, if they are far longer than the rest; the profile leaves them out
    waiting_ns: float | None = None  # in a mean step of its lane
    call_times: list[CallTime] = []  # the largest, here and in the next
    python_times: list[CallTime] = []  # of a trace with stacks: each function with all that it calls
    tallies: dict[str, bytes] = {}  # for all operators, kernels, copies and arithmetic, as arrays.TALLY
    declared_groups: list[list[int]] = []  # the rank's smaller process groups, whether or not it used them
    series: list[Series] = []  # what the `series` column of the rank's collectives refers to
    memory: list[MemoryCurve] = []
    profile: StepProfile | None = None
    precision: Precision | None = None
    links: list[Link] = []
    history: History | None = None
    digest: RankDigest | None = None  # of the records before the window
    activities_ms: dict[str, float] = {}  # in the window, by the stack samples: training, evaluation, …
    versions: dict[str, str] = {}  # of the software and the GPU, as the trace's header names them

    @property
    def breakdown(self) -> Breakdown | None:
        """The GPU's breakdown if the rank has one, or else the CPU's."""
        return self.gpu or self.cpu

    @property
    def judged_steps(self) -> list[Step]:
        return self.steps[self.num_warm_up :]

    def num_periods(self, profile: StepProfile) -> float:
        """Returns how many steps the window's totals cover, counting the partial steps at its ends."""
        # The host runs ahead of a GPU, and its steps may be far shorter than the window.
        if self.gpu:
            return max(len(self.steps), profile.num_steps)
        return max((self.end_ns - self.start_ns) / profile.step_ns, 1)
