"""A two-rank training script with ordinary mistakes. The file that argv names says which one is on."""

import gc
import json
import sys
import threading
import time
from pathlib import Path

gc.set_threshold(100_000)  # or collecting takes a third of the time that torch needs to start

import torch
import torch.distributed as dist
from torch import nn

SWITCH = Path(sys.argv[1])


def is_on(mistake):
    return rank == 0 and SWITCH.read_text() == mistake


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            if is_on("loader"):
                read_remote()
            yield torch.randn(8, 32)


def read_remote():
    time.sleep(0.1)


def write_metrics():
    json.dumps(list(range(900_000)))


def upload_loop():
    while is_on("thread"):
        [str(number) for number in range(400_000)]


def save_checkpoint():
    while is_on("save"):
        time.sleep(0.05)


@torch.no_grad()
def evaluate():
    model.eval()
    while SWITCH.read_text() == "evaluation":
        model(torch.randn(8, 32))
        time.sleep(0.02)
    model.train()


dist.init_process_group("gloo")
rank, uploader = dist.get_rank(), threading.Thread()
model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for batch in torch.utils.data.DataLoader(Samples(), batch_size=None, num_workers=1):
    model(batch).square().mean().backward()
    optimizer.step()
    time.sleep(0.03)
    if is_on("metrics") or is_on("save"):
        write_metrics()
    if is_on("thread") and not uploader.is_alive():
        (uploader := threading.Thread(target=upload_loop, name="uploader", daemon=True)).start()
    save_checkpoint()
    dist.broadcast(evaluates := torch.tensor([is_on("evaluation")]), 0)
    if evaluates:
        evaluate()
