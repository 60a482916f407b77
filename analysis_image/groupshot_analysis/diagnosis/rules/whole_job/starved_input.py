"""Most ranks wait for their batches, so none is late."""

import statistics
from collections.abc import Iterator

from groupshot_analysis.diagnosis.rules.python_function import with_function_between_steps
from groupshot_analysis.diagnosis.rules.rule import Claim, JobEvidence, Rule, TypicalGpu
from groupshot_analysis.units import duration

# A CPU has nothing to overlap loading with, so a fair share of it is usual.
_MIN_SHARE_ON_CPU = 1 / 3
_MIN_WAIT_NS = 5_000_000
_NEXT_STEP = "Add DataLoader workers and pin_memory, prefetch, or move the data closer."


def idle_between_steps(job: JobEvidence, in_loader: bool) -> TypicalGpu | None:
    """Returns the typical GPU if it idles between steps, and the host is, or is not, in a DataLoader then."""
    gpu = job.typical_gpu(lambda profile, idle: idle.input_ns / profile.step_ns)
    if gpu is None:
        return None
    steps = next(data.summary.judged_steps for data, profile in job.profiles if profile is gpu.profile)
    loading_ns = statistics.fmean([step.data_loading_ns for step in steps] or [gpu.profile.loader_ns or 0])
    return gpu if (2 * loading_ns >= gpu.idle.input_ns) == in_loader else None


def find(job: JobEvidence) -> Iterator[Claim]:
    if gpu := idle_between_steps(job, in_loader=True):
        evidence = (
            f"The GPU idles for {gpu.of_step(gpu.idle.input_ns)} while the host fetches the next batch."
        )
        yield with_function_between_steps(Claim(None, gpu.share, evidence, _NEXT_STEP), job, gpu)
    waits = [(p.loader_ns, p.step_ns) for _, p in job.profiles if p.loader_ns is not None and not p.gpu_idle]
    if waits:
        wait_ns, step_ns = (statistics.median_low(column) for column in zip(*waits, strict=True))
        if wait_ns >= max(_MIN_SHARE_ON_CPU * step_ns, _MIN_WAIT_NS):
            evidence = (
                f"The median rank waits {duration(wait_ns)} of a {duration(step_ns)} step for its DataLoader."
            )
            yield Claim(None, wait_ns / step_ns, evidence, _NEXT_STEP)


RULE = Rule("data_loading", "starved of input", "phases", find)
