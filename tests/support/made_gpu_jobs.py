"""Simulates data-parallel ranks whose hosts launch kernels ahead of their GPUs, and writes their traces."""

from dataclasses import dataclass, field

from tests.support.made_traces import ALL_REDUCE, T0, kernel, launch, span, write_job

_BACKWARD = "autograd::engine::evaluate_function: {}"
_CALL_US = 12


@dataclass
class GpuJob:
    """As it stands it is healthy. Times are microseconds."""

    num_ranks: int = 2
    num_steps: int = 6
    num_layers: int = 20  # each has one kernel forward and one backward
    kernel_us: int = 500
    kernel_name: str = "ampere_bf16_s16816gemm"
    reads_each_layer: bool = False  # with .item(), and then thinks for 400 µs
    num_optimizer_kernels: int = 0  # or else one fused kernel
    all_reduce_us: int = 300
    overlaps: bool = True  # the all-reduce runs beside the second half of the backward pass
    pauses_us: dict = field(default_factory=dict)  # by rank and layer, in the backward pass
    warm_up_us: dict = field(default_factory=dict)  # by rank, in the first step
    # By rank: the Python calls between steps, as (names from the outermost in, microseconds or "read").
    python_calls: dict = field(default_factory=dict)

    def step_us(self):
        return max(rank.host - T0 for rank in self._simulate()) / self.num_steps

    def saved_pct(self, **mended):
        return 100 * (1 - GpuJob(**vars(self) | mended).step_us() / self.step_us())

    def write(self, folder, **header):
        return write_job(folder, [rank.events for rank in self._simulate()], **header)

    def _simulate(self):
        ranks = [_Rank(self, number) for number in range(self.num_ranks)]
        num_before = self.num_layers // 2 if self.overlaps else self.num_layers
        for step in range(self.num_steps):
            began = [rank.host for rank in ranks]
            for rank in ranks:
                rank.host += 20 + self.warm_up_us.get(rank.number, 0) * (step == 0)
                rank.call_python()
                rank.forward()
                rank.backward(range(num_before))
            arrivals = [rank.launch("nccl:all_reduce", "user_annotation") for rank in ranks]
            end_us = max(start_us for _, start_us in arrivals) + self.all_reduce_us
            for rank, (number, start_us), began_us in zip(ranks, arrivals, began, strict=True):
                rank.events.append(kernel(ALL_REDUCE, start_us, end_us - start_us, 20, correlation=number))
                rank.backward(range(num_before, self.num_layers))
                rank.gpu = max(rank.gpu, end_us)
                rank.optimize()
                if not self.python_calls:
                    rank.read()
                rank.events.append(
                    span("user_annotation", f"ProfilerStep#{step}", began_us, rank.host - began_us)
                )
        return ranks


class _Rank:
    def __init__(self, job, number):
        self.job, self.number, self.events = job, number, []
        self.host = self.gpu = T0

    def launch(self, name, category="cpu_op"):
        """Returns the launch's id, and when its kernel can start."""
        number = len(self.events)
        self.events += [span(category, name, self.host + 1, _CALL_US - 2), launch(self.host + 3, number)]
        self.host += _CALL_US
        return number, max(self.gpu, self.host)

    def run(self, operator, name, time_us):
        number, start_us = self.launch(operator)
        self.events.append(kernel(name, start_us, time_us, correlation=number))
        self.gpu = start_us + time_us

    def read(self):
        time_us = max(self.gpu - self.host, 0) + 6
        self.events.append(span("cpu_op", "aten::item", self.host, time_us))
        self.events.append(span("cuda_runtime", "cudaStreamSynchronize", self.host + 1, time_us - 2))
        self.host += time_us

    def call_python(self):
        for names, time_us in self.job.python_calls.get(self.number, []):
            began_us = self.host
            self.host += len(names)
            if time_us == "read":
                self.read()
            else:
                self.host += time_us
            for depth, name in enumerate(names):
                self.events.append(
                    span("python_function", name, began_us + depth, self.host - began_us - depth)
                )

    def forward(self):
        for _ in range(self.job.num_layers):
            self.run("aten::linear", self.job.kernel_name, self.job.kernel_us)
            if self.job.reads_each_layer:
                self.read()
                self.host += 400

    def backward(self, layers):
        for layer in layers:
            began_us = self.host
            self.run("aten::mm", self.job.kernel_name, self.job.kernel_us)
            if pause_us := self.job.pauses_us.get((self.number, layer)):
                self.events.append(span("cpu_op", "ExchangeBackward", self.host, pause_us))
                self.host += pause_us
            self.events.append(span("cpu_op", _BACKWARD.format("Mm"), began_us, self.host - began_us))

    def optimize(self):
        began_us = self.host
        for _ in range(self.job.num_optimizer_kernels):
            self.run("aten::add_", "vectorized_elementwise_kernel", 10)
        if not self.job.num_optimizer_kernels:
            self.run("aten::_fused_adamw_", "multi_tensor_apply_kernel", 200)
        self.events.append(
            span("user_annotation", "Optimizer.step#AdamW.step", began_us, self.host - began_us)
        )
