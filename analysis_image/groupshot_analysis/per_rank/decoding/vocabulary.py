"""Classifies events, once for each distinct category and name."""

import enum
import re
from array import array
from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np

from groupshot_analysis.arrays import Array
from groupshot_analysis.per_rank.decoding.details import FLOP_OPERATORS, Detail

K = TypeVar("K", bound=Hashable)


class Role(enum.IntFlag):
    OPERATOR = enum.auto()
    ANNOTATION = enum.auto()
    LAUNCH = enum.auto()  # any call of the GPU's runtime or driver
    DEVICE = enum.auto()  # a kernel, copy or fill on a GPU
    SPAN = enum.auto()  # the profiler's own record of its window
    COMPUTE = enum.auto()
    COMMUNICATION = enum.auto()
    MEMORY = enum.auto()
    DATA_LOADING = enum.auto()
    STEP_ANCHOR = enum.auto()  # marks or recurs with steps
    COLLECTIVE_CALL = enum.auto()  # the host's record of a collective that runs on a GPU
    ARITHMETIC = enum.auto()
    WORK = enum.auto()  # an operator of a library, such as aten::mm, and not a wrapper around others
    FORWARD = enum.auto()  # shows that a forward pass has begun
    BACKWARD = enum.auto()  # a node of the backward pass
    SYNC = enum.auto()  # the host waits for the GPU
    ISSUE = enum.auto()  # the operator that asks for a collective
    WAIT = enum.auto()  # the operator that waits for one
    GRAPH = enum.auto()  # launches a whole CUDA graph
    PYTHON = enum.auto()  # a call of a Python function, in a trace with stacks


DEVICE_CATEGORIES = {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset", "mtia_ccp_events"}
_LAUNCH_CATEGORIES = {"cuda_runtime", "cuda_driver", "Runtime", "mtia_runtime"}
_HOST_CATEGORIES = {"cpu_op", "user_annotation", "Operator", "", None}

STEP_MARKER = re.compile(r"ProfilerStep#([0-9]{1,18})$")
OPTIMIZER_STEP = "Optimizer.step#"
DATA_LOADER = "enumerate(DataLoader)#"
MODULE = "nn.Module: "  # a trace with stacks has a span for each module's forward
DDP_FORWARD = "DistributedDataParallel.forward"

_COLLECTIVE_KERNEL = re.compile(
    r"^[nr]ccl.*Kernel|\b(?:nccl(?:Dev|Symk?Dev)?Kernel|mscclKernel|cross_device_reduce)"
    # Symmetric memory.
    r"|\b(?:multimem|one_shot|two_shot)_(?:one_shot_)?(?:all_reduce|all_gather|reduce)"
    r"|(?:^|symmetric_memory::(?:\(anonymous namespace\)::)?)(?:barrier|put_signal|wait_signal)_kernel"
    # DeepEP. Its `layout` kernels and its epilogues only compute.
    r"|\b(?:deep_ep|dpsk::ep)::(?:\w+::)*(?:(?:cached_)?notify\w*|(?:hybrid_)?(?:dispatch|combine)(?:_impl)?"
    r"|barrier(?:_impl)?|clean_low_latency_buffer|pp_(?:send|recv)_impl)\b"
    # TransformerEngine's userbuffers, and NVSHMEM.
    r"|\bk?userbuffers_|\bnvshmem\w*(?:::|_)\w|\b\w+_on_stream_kernel"
)
# These only ask for, wait for or wrap other work.
_NOT_COMPUTE = ("c10d::", "_c10d_functional::", "c10d_functional::", "autograd::engine::")
_WORK = re.compile(r"\w+::\w+$")
_LAYER = re.compile(
    r"aten::(?:linear|conv\w*|embedding\w*|matmul|b?mm|addmm|einsum|(?:batch|layer|group|rms)_norm|lstm|gru"
    r"|rnn_\w+|scaled_dot_product_attention)$"
)
_FORWARD_WRAPPERS = (DDP_FORWARD, "FullyShardedDataParallel.forward", "FSDP::root_pre_forward")
_BACKWARD_NODE = re.compile(r"autograd::engine::evaluate_function|\w+Backward[0-9]*$|torch::autograd::Accum")
_SYNC = re.compile(r"(?:cuda|hip)(?:(?:Stream|Device|Event)Synchronize|Memcpy|MemcpyWithStream)$")


def kernel_role(category: str, name: str) -> Role:
    if _COLLECTIVE_KERNEL.search(name):
        return Role.COMMUNICATION
    if "mem" in category.lower() or name.startswith(("Memcpy", "Memset", "dma")):
        return Role.MEMORY
    return Role(0) if "Memcpy" in name or "Sync" in name else Role.COMPUTE


def role_of(category: str | None, name: str) -> Role:
    if category in DEVICE_CATEGORIES:
        return Role.DEVICE | kernel_role(category, name)
    if category in _LAUNCH_CATEGORIES:
        role = Role.LAUNCH | (Role.GRAPH if "GraphLaunch" in name else Role(0))
        return role | (Role.SYNC if _SYNC.match(name) else Role(0))
    if category == "python_function":
        return Role.ANNOTATION if name.startswith(MODULE) else Role.PYTHON
    if category not in _HOST_CATEGORIES:
        return Role.SPAN if category == "Trace" else Role(0)
    # Older traces file annotations under operators, so the well-known ones go by name.
    if STEP_MARKER.match(name):
        return Role.STEP_ANCHOR
    if name.startswith(("gloo:", "mpi:")):
        return Role.COMMUNICATION  # asynchronous, so no part of its thread's call tree
    if name.startswith("nccl:") or name == "record_param_comms":
        return Role.ANNOTATION | Role.COLLECTIVE_CALL
    if name.startswith(DATA_LOADER):
        return Role.ANNOTATION | Role.STEP_ANCHOR | Role.DATA_LOADING
    role = Role.FORWARD if name.startswith(_FORWARD_WRAPPERS) or _LAYER.match(name) else Role(0)
    if name.startswith((OPTIMIZER_STEP, DDP_FORWARD)):
        return role | Role.ANNOTATION | Role.STEP_ANCHOR
    if category == "user_annotation":
        return role | Role.ANNOTATION
    role |= Role.OPERATOR | (Role.BACKWARD if _BACKWARD_NODE.match(name) else Role(0))
    if name.endswith("c10d_functional::wait_tensor"):
        return role | Role.WAIT
    if name.startswith("c10d::"):
        return role | Role.ISSUE
    if name.startswith(_NOT_COMPUTE):
        return role
    role |= Role.COMPUTE | (Role.WORK if _WORK.match(name) else Role(0))
    return role | (Role.ARITHMETIC if name in FLOP_OPERATORS else Role(0))


class Numbering(dict[K, int], Generic[K]):
    """Gives each new key the next number."""

    def __missing__(self, key: K) -> int:
        number = self[key] = len(self)
        return number


class _Packed(dict[tuple[str | None, str | None, object, object], int]):
    """Maps an event to its label and track as one number, so that each event costs one look-up."""

    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._labels, self._tracks = vocabulary.labels, vocabulary.tracks
        self._roles = vocabulary.roles_by_packed

    def __missing__(self, key: tuple[str | None, str | None, object, object]) -> int:
        number = self[key] = self._labels[key[:2]] << 32 | self._tracks[key[2:]]
        self._roles[number] = int(role_of(key[0], key[1] or ""))
        return number


class Vocabulary:
    """The distinct labels, tracks and details of one trace, which its events refer to by number."""

    def __init__(self) -> None:
        self.labels: Numbering[tuple[str | None, str | None]] = Numbering()  # category and name
        self.tracks: Numbering[tuple[object, object]] = Numbering()  # pid and tid
        self.roles_by_packed: dict[int, int] = {}
        self.packed = _Packed(self)
        self.details: list[Detail] = []
        self.categories: list[str | None] = []
        self.names: list[str] = []
        self._roles = array("i")

    def roles(self, labels: Array) -> Array:
        num_new = len(self.labels) - len(self.names)
        newest_first = reversed(self.labels)
        for category, name in reversed([next(newest_first) for _ in range(num_new)]):
            self.categories.append(category)
            self.names.append(name or "")
            self._roles.append(role_of(category, name or ""))
        roles: Array = np.frombuffer(self._roles, np.int32)[labels]
        return roles

    def track_names(self, part: int) -> list[str]:
        """Returns the pid (part 0) or tid (part 1) of each track."""
        return [str(track[part]) for track in self.tracks]


def has(roles: Array, wanted: int) -> Array:
    """Returns a mask of the entries that have any of the wanted roles."""
    found: Array = roles & int(wanted) != 0
    return found
