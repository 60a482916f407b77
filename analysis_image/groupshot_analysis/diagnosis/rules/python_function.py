"""Names the function that holds the lost time, where the traces have Python stacks."""

import re
import statistics
import sys
from typing import NamedTuple

from groupshot_analysis.diagnosis.contrast import Contrast
from groupshot_analysis.diagnosis.engine.search import EXCLUSIVE, RELAYS
from groupshot_analysis.diagnosis.rules.rule import Claim, JobEvidence, TimesByName, TypicalGpu
from groupshot_analysis.per_rank.stepwise.python_times import MAX_FUNCTIONS
from groupshot_analysis.summary import CallTime
from groupshot_analysis.units import duration
from groupshot_core.formats.findings import Code

_ALL_BETWEEN_STEPS = 0.8  # of a function's median time; the part between steps is a mean
_FUNCTION = re.compile(r"(.*)\(([0-9]{1,9})\): (.*)")
_BUILT_IN = re.compile(r"<built-in (?:function|method) (\w+).*")
# The profiler cuts sys.path's folders off each file, so only a package's name shows that it is a library.
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "torchdata", "torchmetrics", "torchrec", "triton", "apex"),
    *("transformers", "accelerate", "datasets", "diffusers", "peft", "tokenizers", "safetensors", "timm"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "deepspeed", "transformer_engine", "vllm", "ray"),
    *("numpy", "scipy", "pandas", "pyarrow", "sklearn", "PIL", "matplotlib", "webdataset", "fsspec"),
    *("wandb", "mlflow", "tensorboard", "tqdm", "requests", "urllib3", "boto3", "botocore"),
    "groupshot_hook",
}


class _Function(NamedTuple):
    call: CallTime
    name: str
    file: str  # empty for a built-in
    line: int
    is_exclusive: bool  # it runs only on this rank, or only between steps

    @property
    def is_users(self) -> bool:
        package = self.file.partition("/")[0].removesuffix(".py")
        is_generated = self.file.startswith("<") or "/torchinductor_" in self.file
        return bool(self.file) and not (is_generated or package in _LIBRARIES or "-packages/" in self.file)

    @property
    def is_telling(self) -> bool:
        return self.is_exclusive and not RELAYS.fullmatch(self.name)

    @property
    def code(self) -> Code | None:
        return Code(self.file, self.line, self.name) if self.is_users else None

    def __str__(self) -> str:
        return str(self.code or (f"{self.name} ({self.file}:{self.line})" if self.file else f"{self.name}()"))


def suggesting_stacks(next_step: str, late: Contrast) -> str:
    """Ends the sentence. It suggests --stacks unless the rank and a peer were recorded with them already."""
    has_stacks = late.own.summary.python_times and any(peer.summary.python_times for peer in late.peers)
    return f"{next_step}." if has_stacks else f"{next_step}; a capture with --stacks names the function."


def with_function(claim: Claim, late: Contrast, next_step: str | None = None) -> Claim:
    """Adds the function to a claim about a late rank's host. With one, `next_step` replaces the claim's."""
    peers = [
        TimesByName(peer.summary.python_times, MAX_FUNCTIONS)
        for peer in late.peers
        if peer.summary.python_times
    ]
    if not (peers and late.are_replicas):
        return claim
    least_ns, chain = (claim.lost or 0) * late.own.profile.step_ns / 2, []
    for call in late.own.summary.python_times:
        theirs_ns = statistics.median(times[call.name] for times in peers)
        if call.median_ns - theirs_ns >= least_ns and _gpu_idles(call, least_ns):
            chain += _parsed(call, is_exclusive=theirs_ns <= EXCLUSIVE * call.median_ns)
    if (chosen := _choose(chain)) is None:
        return claim
    theirs_ns = statistics.median(times[chosen.call.name] for times in peers)
    at_most = "" if any(chosen.call.name in times for times in peers) else "at most "
    evidence = (
        f"{claim.evidence} By its Python stacks, it spends {duration(chosen.call.median_ns)} a step in "
        f"{_place(chosen, chain)}; its peers spend {at_most + duration(theirs_ns) if theirs_ns else 'none'}."
    )
    return claim._replace(evidence=evidence, next_step=next_step or claim.next_step, code=chosen.code)


def with_function_between_steps(
    claim: Claim, job: JobEvidence, gpu: TypicalGpu, next_step: str | None = None
) -> Claim:
    """Adds the function to a claim that the whole job's GPUs idle between steps."""
    summary = next(data.summary for data, profile in job.profiles if profile is gpu.profile)
    least_ns, chain = gpu.idle.input_ns / 2, []
    for call in summary.python_times:
        if call.between_steps_ns >= least_ns and _gpu_idles(call, least_ns):
            chain += _parsed(call, is_exclusive=call.between_steps_ns >= _ALL_BETWEEN_STEPS * call.median_ns)
    if (chosen := _choose(chain)) is None:
        return claim
    evidence = f"{claim.evidence} By its Python stacks, the host is then in {_place(chosen, chain)}."
    return claim._replace(evidence=evidence, next_step=next_step or claim.next_step, code=chosen.code)


def _gpu_idles(call: CallTime, least_ns: float) -> bool:
    """While its GPU has work, the host only waits for it, as in .item(), and loses nothing."""
    return call.gpu_idle_ns is None or call.gpu_idle_ns >= least_ns


def _parsed(call: CallTime, is_exclusive: bool) -> list[_Function]:
    """Returns the function, or nothing for a name in no known form."""
    if function := _FUNCTION.fullmatch(call.name):
        return [_Function(call, function[3], function[1], int(function[2]), is_exclusive)]
    built_in = _BUILT_IN.fullmatch(call.name)
    return [_Function(call, built_in[1], "", 0, is_exclusive)] if built_in else []


def _choose(chain: list[_Function]) -> _Function | None:
    """Takes the user's outermost telling function, else their innermost, else a library's telling one.

    Each function of the chain holds over half of the lost time, so each is called by the one before it.
    """
    users = [function for function in chain if function.is_users]
    telling = [function for function in chain if function.is_telling]
    return next(iter([*(function for function in telling if function.is_users), *users[-1:], *telling]), None)


def _place(chosen: _Function, chain: list[_Function]) -> str:
    callee = next((function for function in chain[chain.index(chosen) + 1 :] if function.is_telling), None)
    is_most = callee and 2 * callee.call.median_ns > chosen.call.median_ns
    return f"{chosen}, mostly in {callee}" if is_most else str(chosen)
