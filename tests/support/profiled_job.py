"""A small DDP job that profiles itself: torchrun ... profiled_job.py FOLDER.

It writes one folder of traces for each scenario, so that tests pay for starting torch only once.
"""

import gc
import sys
import time
from pathlib import Path

gc.set_threshold(100_000)  # or collecting takes a third of the time that torch needs to start

import torch
import torch.distributed as dist
from torch import nn

SLOW_RANK = 2
NUM_STEPS = 16


def write_metrics(delay_s: float) -> None:
    time.sleep(delay_s)


def main(folder: Path) -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.set_num_threads(1)
    layers = [nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 14 * 14, 256), nn.ReLU(), nn.Linear(256, 10)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(delay_s: float = 0) -> None:
        with torch.profiler.record_function('load "batch"'):
            if delay_s:
                write_metrics(delay_s)
            batch = torch.randn(64, 3, 16, 16)
        model(batch).sum().mul(1e-3).backward()
        optimizer.step()
        optimizer.zero_grad()

    started = time.monotonic()
    for _ in range(5):
        step()
    delay_s = max(0.05, 2 * (time.monotonic() - started) / 5)  # still slow on a loaded machine

    for scenario in ("healthy", "slow"):
        (folder / scenario).mkdir(exist_ok=True)
        detailed = scenario == "healthy"
        with torch.profiler.profile(
            record_shapes=detailed, profile_memory=detailed, with_stack=not detailed
        ) as profiler:
            for _ in range(NUM_STEPS):
                step(delay_s if scenario == "slow" and rank == SLOW_RANK else 0)
        profiler.export_chrome_trace(str(folder / scenario / f"worker{rank}.json"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
