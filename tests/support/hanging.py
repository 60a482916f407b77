"""A two-rank job that trains a little, and then hangs in the way that its argument names."""

import gc
import os
import sys
import time

gc.set_threshold(100_000)  # or collecting takes a third of the time that torch needs to start

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision, self.text, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, inputs, has_image=True):
        return self.head(self.text(self.vision(inputs) if has_image else inputs))


class Shards(Dataset):
    def __init__(self, length, stuck_at=None):
        self.length, self.stuck_at = length, stuck_at

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.stuck_at:
            read_shard()
        return torch.randn(8)


def read_shard():
    os.read(os.pipe()[0], 1)


def step(inputs, **options):
    model(inputs, **options).sum().backward()
    optimizer.step()
    time.sleep(0.05)


def uneven_loaders():
    for batch in DataLoader(Shards(20 + 3 * rank)):
        step(batch)
    list(DataLoader(Shards(5)))  # as for validation


def skipped_backward():
    for number in range(20):
        if (rank, number) != (1, 7):
            step(torch.randn(2, 8))


def skipped_module():
    for number in range(30):
        step(torch.randn(2, 8), has_image=(rank, number) != (1, 20))


def state_dict_on_one_rank():
    for _ in range(20):
        step(torch.randn(2, 8))
    if rank == 0:
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def stuck_loader():
    for batch in DataLoader(Shards(99, stuck_at=23 if rank else None), num_workers=3):
        step(batch)


def stuck_module():
    for number in range(30):
        if (rank, number) == (1, 20):
            model.module.text.register_forward_hook(lambda *_: read_shard())
        step(torch.randn(2, 8))


def long_compile():
    for _ in range(20):
        step(torch.randn(2, 8))

    def slow_backend(graph, _):
        while True:
            graph.recompile()
            time.sleep(0.001)

    if rank:
        torch.compile(lambda inputs: inputs.sin(), backend=slow_backend)(torch.ones(2))


dist.init_process_group("gloo")
rank, model = dist.get_rank(), Model()
if sys.argv[1] in ("skipped_module", "state_dict_on_one_rank"):
    mesh = init_device_mesh("cpu", (2,))
    for part in (model.vision, model.text, model):
        fully_shard(part, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
globals()[sys.argv[1]]()
dist.barrier()
