"""A one-rank job whose kernels take a known time: training.py DEVICE CONTROL.

It runs the orders of `TrainingJob.run_in` in its own namespace. They choose what a step does by setting
`step`. On the CPU a kernel is a sleep, and a graph is a function that is called again.
"""

import functools
import gc
import statistics
import sys
import time
from pathlib import Path

gc.set_threshold(100_000)  # or collecting takes a third of the time that torch needs to start

import torch
import torch.distributed as dist

DEVICE, CONTROL = sys.argv[1], Path(sys.argv[2])
ON_GPU = DEVICE == "cuda"
KERNEL_MS = 20  # in the forward pass; the backward pass takes twice that
CYCLES_PER_MS = 1_700_000  # roughly: `measure_kernel_ms` gives the real time


def run_kernel(duration_ms):
    if ON_GPU:
        torch.cuda._sleep(duration_ms * CYCLES_PER_MS)
    else:
        time.sleep(duration_ms / 1000)


def measure_kernel_ms():
    if not ON_GPU:
        return KERNEL_MS
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    durations_ms = []
    for _ in range(9):
        events[0].record()
        run_kernel(KERNEL_MS)
        events[1].record()
        events[1].synchronize()
        durations_ms.append(events[0].elapsed_time(events[1]))
    return statistics.median(durations_ms)


class KnownTime(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        run_kernel(KERNEL_MS)
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        run_kernel(2 * KERNEL_MS)
        return gradient


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 8))

    def forward(self, inputs):
        return KnownTime.apply(self.layers(inputs))


def start():
    """The job's first use of its device."""
    global model, optimizer, batch, counter, step
    if ON_GPU:
        torch.cuda.set_device(0)
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured into a graph
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = Model().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch, counter = torch.randn(32, 64, device=DEVICE), torch.zeros(1, device=DEVICE)
    step = eager_step


def train(module):
    module(batch).pow(2).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    counter.add_(1)


def eager_step():
    train(model)
    dist.all_reduce(counter)
    counter.item()


def launch_bound_step():
    """Many tiny kernels, so that any cost added to a launch shows in the step."""
    for _ in range(2000 if ON_GPU else 200):
        counter.mul_(1)
    optimizer.step()
    counter.item()


def capture_graph(while_capturing=lambda: None):
    """Captures a whole step, the optimizer's included, and returns the function that replays it."""
    if not ON_GPU:
        train(model)
        while_capturing()
        return functools.partial(train, model)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        train(model)
        while_capturing()
    return graph.replay


def replay_step(replay):
    before = counter.item()
    replay()
    assert counter.item() == before + 1, "the graph did not run"
    optimizer.step()  # with no gradients, it only ends the step


def compile_layers(mode):
    """Returns a compiled step. On the CPU no code is generated, which would take too long."""
    options = {"mode": mode} if ON_GPU else {"backend": "aot_eager"}
    compiled = torch.compile(model.layers, fullgraph=True, **options)

    def compiled_step():
        torch.compiler.cudagraph_mark_step_begin()
        train(compiled)
        run_kernel(KERNEL_MS)
        counter.item()

    for _ in range(3):  # CUDA graphs are warmed up, recorded and then replayed
        compiled_step()
    return compiled_step


def wait_for_release():
    (CONTROL / "held").touch()
    while (CONTROL / "held").exists():
        time.sleep(0.02)


def stall_device():
    """Issues an all-reduce behind a kernel of about 20 s. The CPU has no queue, so there the host waits."""
    if ON_GPU:
        run_kernel(20_000)
        dist.all_reduce(counter)
        (CONTROL / "held").touch()
        counter.item()
    else:
        wait_for_release()


def allocate_too_much():
    torch.empty(2**50, dtype=torch.uint8, device=DEVICE)


step = functools.partial(time.sleep, 0.02)
while not (CONTROL / "stop").exists():
    step()
    order = CONTROL / "0.run"
    if order.exists():
        code = order.read_text()
        order.unlink()
        exec(code)
        order.with_suffix(".done").touch()
if dist.is_initialized():
    dist.destroy_process_group()
