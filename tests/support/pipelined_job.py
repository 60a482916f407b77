"""A real torch.distributed.pipelining job that profiles itself, once for each variant that it is given.

    torchrun --nproc-per-node=2 pipelined_job.py FOLDER ROUNDS 1f1b:even:even interleaved:long_last:uneven ...

A variant is a schedule, the stages' sizes and the micro-batches' lengths. The benchmark's all do the same
work. Each one's traces go in a folder of its name. The variants then take turns, unprofiled, for ROUNDS, and
their median steps go in steps_ms.json.
"""

import gc
import json
import random
import statistics
import sys
import time
from pathlib import Path

gc.set_threshold(100_000)  # or collecting takes a third of the time that torch needs to start

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

WIDTH, TOKENS, MICRO_BATCHES, NUM_STEPS = 256, 256, 6, 8
LAYERS = {
    "even": (6, 6),
    "long_last": (2, 10),
    "long_first": (10, 2),
    "very_long_last": (2, 30),  # it outweighs the sends even on a busy machine
}  # of the first stage, and of the others
LENGTHS = {"even": [1.0] * MICRO_BATCHES, "uneven": [0.2, 0.2, 0.4, 1.0, 2.1, 2.1]}


class Layers(nn.Module):
    """Shapes between stages are fixed, so a micro-batch's length is its tokens that are not padding."""

    def __init__(self, count, lengths):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(count))
        )
        self.lengths, self.num_calls = lengths, 0

    def forward(self, padded):
        length = round(TOKENS * self.lengths[self.num_calls % MICRO_BATCHES])
        self.num_calls += 1
        return torch.cat([self.layers(padded[:length]), padded[length:]])


class Variant:
    def __init__(self, name):
        schedule, sizes, lengths = name.split(":")
        rank, size, num_chunks = dist.get_rank(), dist.get_world_size(), 1 + (schedule == "interleaved")
        self.lengths, self.chance = list(LENGTHS[lengths]), random.Random(0)
        self.modules = [
            Layers(LAYERS[sizes][min(rank, 1)] // num_chunks, self.lengths) for _ in range(num_chunks)
        ]
        stages = [
            PipelineStage(module, rank + chunk * size, size * num_chunks, torch.device("cpu"))
            for chunk, module in enumerate(self.modules)
        ]
        kind = ScheduleInterleaved1F1B if num_chunks > 1 else Schedule1F1B
        self.schedule = kind(
            stages if num_chunks > 1 else stages[0], MICRO_BATCHES, loss_fn=lambda out, _: out.sum()
        )
        self.optimizer = torch.optim.SGD(nn.ModuleList(self.modules).parameters(), lr=1e-9)
        self.batch = torch.randn(MICRO_BATCHES * round(2.1 * TOKENS), WIDTH)

    def step(self):
        began_s = time.perf_counter()
        self.chance.shuffle(self.lengths)
        for module in self.modules:
            module.num_calls = 0
        self.schedule.step(*[self.batch] * (dist.get_rank() == 0), target=self.batch, return_outputs=False)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return 1000 * (time.perf_counter() - began_s)


def main(folder, num_rounds, names):
    dist.init_process_group("gloo")
    variants = {name: Variant(name) for name in names}
    for name, variant in variants.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for _ in range(2):
            variant.step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            for _ in range(NUM_STEPS + 1):
                variant.step()
        profiler.export_chrome_trace(str(folder / name / f"rank-{dist.get_rank()}.json"))
    steps_ms = {name: [] for name in names}
    for _ in range(num_rounds):
        for name, variant in variants.items():
            steps_ms[name].append(statistics.fmean([variant.step() for _ in range(4)][1:]))
    if num_rounds and dist.get_rank() == 0:
        medians_ms = {name: statistics.median(times_ms) for name, times_ms in steps_ms.items()}
        (folder / "steps_ms.json").write_text(json.dumps(medians_ms))
    dist.barrier()
    dist.destroy_process_group()


main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
