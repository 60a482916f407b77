"""Groupshot's analysis beside HolisticTraceAnalysis, from stored gzip to finished result.

    .venv/bin/python -m benchmarks.analysis [--trace FILE] [--only speed,imports,size,ranks,wide]

Each run is a fresh process, so imports count on both sides. Memory is the peak of the largest process.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
GROUPSHOT = [sys.executable, "-m", "groupshot"]
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
hta = TraceAnalysis(trace_files=dict(enumerate(sys.argv[1:])), trace_dir="/")
hta.get_temporal_breakdown(visualize=False)
hta.get_comm_comp_overlap(visualize=False)
hta.get_gpu_kernel_breakdown(visualize=False)
"""
# The least that any analysis on this JSON decoder costs: the libraries, and each event decoded and dropped.
DECODE_ONLY = """
import sys, pyarrow.parquet
from groupshot_analysis.per_rank.decoding.decode import Event
from groupshot_core.traces import TraceReader
for block in TraceReader(open(sys.argv[1], "rb"), 1 << 17).blocks(Event):
    pass
"""
REPEAT = """
import sys, pathlib
from benchmarks.analysis_traces import write_repeated
print(write_repeated(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), int(sys.argv[3])))
"""
WIDE_JOB = """
import sys, pathlib
from tests.support.made_meshes import MeshJob
job = MeshJob(data=int(sys.argv[2]) // 32, tensor=8, stages=(1, 1, 1, 1.3), slow_ranks={77: 2})
job.write(pathlib.Path(sys.argv[1]))
"""
REDUCE = """
from groupshot_analysis.pipeline.reduce_stage import AnalysisOptions, reduce_ranks
from groupshot_tasks.catalog.listing import find_capture
analysis = reduce_ranks(find_capture("latest"), AnalysisOptions())
print(analysis.report_uri, analysis.verdict, sep="\\n")
"""
QUERY = "SELECT name, count(*), sum(duration_ns) FROM events GROUP BY name ORDER BY 3 DESC LIMIT 10"


class Cost(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_mb: float
    output: str

    def __str__(self) -> str:
        return f"{self.cpu_s:6.2f} CPU s {self.wall_s:6.2f} s {self.peak_mb:5.0f} MB"


def run(*command: object) -> Cost:
    """Runs a command and measures it. A child's peak starts at this process's size, so this stays small."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        started = time.monotonic()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=errors, cwd=ROOT)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        wall_s = time.monotonic() - started
        out.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"A step failed with status {process.returncode}:\n{errors.read()}")
        return Cost(usage.ru_utime + usage.ru_stime, wall_s, usage.ru_maxrss * 1024 / 1e6, out.read().strip())


def analyze(folder: Path, repeats: int = 1) -> Cost:
    """Imports the folder's traces, and returns the median cost of fresh analyses."""
    capture = Path(json.loads(run(*GROUPSHOT, "import", folder, "--json").output)["manifest_uri"]).parent
    costs = []
    for _ in range(repeats):
        shutil.rmtree(capture / "analyses")
        costs.append(run(*GROUPSHOT, "analyze", capture, "--json"))
    return sorted(costs)[repeats // 2]


def make_job(source: Path, folder: Path, size_mb: int, num_ranks: int = 1) -> str:
    folder.mkdir()
    size_bytes = int(run(sys.executable, "-c", REPEAT, source, folder / "rank-0.json.gz", size_mb).output)
    for rank in range(1, num_ranks):
        os.link(folder / "rank-0.json.gz", folder / f"rank-{rank}.json.gz")
    return f"{num_ranks} × {size_bytes / 1e6:,.0f} MB"


def show(label: str, figure: object) -> None:
    print(f"{label:<42}{figure}", flush=True)


def speed(source: Path, scratch: Path) -> None:
    label = make_job(source, scratch / "speed", 150)
    ours = analyze(scratch / "speed", repeats=5)
    show(f"groupshot analyze, {label}", ours)
    show("groupshot sql, an aggregate over events", run(*GROUPSHOT, "sql", "latest", QUERY))
    trace = scratch / "speed" / "rank-0.json.gz"
    decoding = sorted(run(sys.executable, "-c", DECODE_ONLY, trace) for _ in range(5))[2]
    show("decoding alone", decoding)
    theirs = run(sys.executable, "-c", HTA, trace)
    show("HTA load + temporal + overlap + kernels", theirs)
    show("HTA's CPU time over ours", f"{theirs.cpu_s / ours.cpu_s:6.1f}×")
    show("HTA's CPU time over decoding alone", f"{theirs.cpu_s / decoding.cpu_s:6.1f}×")


def imports(source: Path, scratch: Path) -> None:
    label = make_job(source, scratch / "imports", 30, num_ranks=8)
    ours = sorted(run(*GROUPSHOT, "import", scratch / "imports", "--json") for _ in range(5))[2]
    show(f"groupshot import, {label}", ours)
    theirs = run(sys.executable, "-c", HTA, *sorted((scratch / "imports").iterdir()))
    show("HTA load + temporal + overlap + kernels", theirs)
    show("HTA's CPU time over ours", f"{theirs.cpu_s / ours.cpu_s:6.1f}×")


def size(source: Path, scratch: Path) -> None:
    label = make_job(source, scratch / "size", 1500)
    show(f"groupshot analyze, {label}", analyze(scratch / "size"))
    show("groupshot sql, an aggregate over events", run(*GROUPSHOT, "sql", "latest", QUERY))


def ranks(source: Path, scratch: Path) -> None:
    for num_ranks in (4, 64):
        label = make_job(source, scratch / f"ranks-{num_ranks}", 50, num_ranks)
        cost = analyze(scratch / f"ranks-{num_ranks}")
        show(f"groupshot analyze, {label}", f"{cost}  {cost.cpu_s / cost.wall_s:.1f} cores busy")


def wide(source: Path, scratch: Path, widths: list[int]) -> None:
    for width in widths:
        run(sys.executable, "-c", WIDE_JOB, scratch / f"wide-{width}", width)
        run(*GROUPSHOT, "import", scratch / f"wide-{width}")
        cost = run(sys.executable, "-c", REDUCE)
        report, verdict = cost.output.splitlines()
        size_mb = Path(report).stat().st_size / 1e6
        show(f"reduce, {width:,} simulated ranks", f"{cost}  report {size_mb:.1f} MB  {verdict}")


def main() -> None:
    parts = {part.__name__: part for part in (speed, imports, size, ranks, wide)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    default_trace = ROOT.parent / "shared/corpus/v100-ddp-large/rank-1.json.gz"
    parser.add_argument("--trace", type=Path, default=default_trace, help="a gzipped GPU trace to repeat")
    parser.add_argument("--only", default=",".join(parts))
    parser.add_argument("--widths", default="256,1024", help="numbers of ranks, in multiples of 32")
    options = parser.parse_args()
    parts["wide"] = partial(wide, widths=list(map(int, options.widths.split(","))))
    if not options.trace.is_file():
        parser.error(
            f"{options.trace} is missing. Give --trace, such as HolisticTraceAnalysis's "
            "tests/data/df_index_resolver/df_index_resolver.json.gz."
        )
    if not set(options.only.split(",")) <= set(parts):
        parser.error(f"--only takes {', '.join(parts)}")
    with tempfile.TemporaryDirectory(prefix="groupshot-benchmark-") as scratch:
        os.environ["GROUPSHOT_STORE"] = f"{scratch}/store"
        for name in options.only.split(","):
            parts[name](options.trace.resolve(), Path(scratch))


if __name__ == "__main__":
    main()
