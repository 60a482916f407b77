"""A small, seeded training script that knows nothing of Groupshot. Tests steer it through files in --control.

stop            every rank leaves its loop and exits 0
<rank>.run      that rank runs the file's Python between two steps, once, then creates <rank>.done
"""

import argparse
import gc
import json
import os
import threading
import time
from pathlib import Path

gc.set_threshold(100_000)  # or collecting takes a third of the time that torch needs to start

import torch
import torch.distributed as dist


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--control", type=Path, required=True)
    parser.add_argument(
        "--mode", choices=["ddp", "apart", "alone"], default="ddp", help="apart: no collectives"
    )
    parser.add_argument("--step-s", type=float, default=0.05)
    parser.add_argument("--slow-rank", type=int, default=-1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--max-steps", type=int, default=30_000)
    parser.add_argument("--on-thread", action="store_true", help="train while the main thread only waits")
    options = parser.parse_args()
    if options.on_thread:
        trainer = threading.Thread(target=train, args=[options])
        trainer.start()
        trainer.join()
    else:
        train(options)


def train(options):
    if options.mode != "alone":
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    rank = int(os.environ.get("RANK", "0"))
    torch.manual_seed(rank)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1))
    model.to(options.device)
    if options.mode == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for step in range(options.max_steps):
        with torch.profiler.record_function(f"marker-of-rank-{rank}"):
            inputs = torch.randn(8, 16).to(options.device)
        with torch.profiler.record_function(f"true-step-{step}"):
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean()
        time.sleep(options.step_s * (3 if rank == options.slow_rank else 1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item().hex())
        order = options.control / f"{rank}.run"
        if order.exists():
            code = order.read_text()
            order.unlink()
            exec(code, globals() | locals())
            order.with_suffix(".done").touch()
        stop = torch.tensor([float((options.control / "stop").exists())])
        if options.mode == "ddp":
            stop = stop.to(options.device)
            dist.all_reduce(stop)
        if stop.item():
            break
    (options.control / f"{rank}.losses").write_text(json.dumps(losses))
    if options.mode != "alone":
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
