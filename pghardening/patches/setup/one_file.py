from __future__ import annotations

import os
import pickle
import time
from itertools import combinations, islice
from typing import Any, Iterator

from ...core import callsite, host, text
from ...core.finding import Finding
from ...core.guards import Invocation
from ...core.limits import LIMITS
from ...core.patch import Harm, Kind, Patch, Phase, Target
from ...core.tensors import is_dtensor, leaves
from ...core.upstream import own_rank
from ...peers import facts, job

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.WRONG,
    symptom="A checkpoint from `torch.save` is corrupt, can't be loaded just then, or holds only part of the weights.",
    cause="`torch.save` knows nothing of other ranks. They may write one file at once, read it while it is written, or "
    "leave a sharded model to rank 0.",
    remedy="A load that fails while another process of its host writes the file names that process.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://github.com/pytorch/pytorch/issues/12042",
    phase=Phase.OBSERVE,
)
PATCH.uses(job.launches_and_waits)
HINTS = PATCH.part(
    Kind.HINT,
    "Warns of ranks of one host that write to one file at the same moment, and of shards that only rank 0 saves.",
)
HINTS.uses(job.launches_and_waits)

_FIRST_SAVES = 16
_MOST_LEAVES = 1024  # how many values of a saved dict are searched for shards


class _State:
    def __init__(self) -> None:
        self.paths: facts.Fact | None = None
        self.shards: facts.Fact | None = None
        self.saves: list[dict[str, Any]] = []  # the first few saves, timed by this host's clock
        # On rank 0, after it has saved shards: how many calls it had made before that save, and the save's details.
        self.lone_save: tuple[int, dict[str, Any]] | None = None
        self.lone_since = 0.0


state = HINTS.keeps(_State)


@HINTS.on(job.OPENED)
def open_the_facts() -> None:
    HINTS.drop_state()
    state.paths = facts.Fact(HINTS, "paths", rules=facts.Rules(on_overview=_decide_on_paths))
    state.shards = facts.Fact(HINTS, "shards", rules=facts.Rules(on_overview=_decide_on_shards))


def _path(given: Any) -> str:
    name = os.fspath(given) if isinstance(given, (str, os.PathLike)) else getattr(given, "name", None)
    return os.path.realpath(name) if isinstance(name, str) and os.path.isfile(name) else ""


def _holds_shards(saved: Any) -> bool:
    values = islice(leaves(saved), _MOST_LEAVES)
    return any(is_dtensor(each) and each._local_tensor.numel() < each.numel() for each in values)


@HINTS.guard(Target("torch.serialization", "save", "obj f"))
def note_the_save(invocation: Invocation) -> Iterator[None]:
    if not (job.has_peers() and state.paths and state.shards):
        return
    has_shards = _holds_shards(invocation["obj"])
    if not has_shards and len(state.saves) >= _FIRST_SAVES:
        return
    calls = job.count_calls()
    began = time.monotonic()
    yield
    path = _path(invocation["f"]) if invocation.error is None else ""
    if not (path or has_shards):
        return
    details = {"path": text.printable(path), "line": callsite.user_line()}
    if path and len(state.saves) < _FIRST_SAVES and host.pid_space():
        file = f"{host.pid_space()} {os.stat(path).st_dev} {details['path']}"
        state.saves.append({**details, "file": file, "began": began, "ended": time.monotonic()})
        state.paths.post(list(state.saves))
        state.paths.hasten()
    if has_shards:  # post even without a path, since a peer may save into a buffer and send that elsewhere
        state.shards.post(None)
        state.shards.hasten()
        if path and not own_rank():
            state.lone_save = calls, details


@HINTS.on(job.POLLED)
def note_that_rank_0_has_gone_on() -> None:
    if state.shards and state.lone_save and job.count_calls() > state.lone_save[0]:
        state.shards.post(state.lone_save[1])
        state.lone_save = None


@HINTS.on(job.ENDING)
def finish(error: BaseException | None, is_uncaught: bool) -> None:
    if not error:
        note_that_rank_0_has_gone_on()


def _decide_on_paths(overview: facts.Overview) -> Finding | None:
    saves = [(each.rank, save) for each in overview.postings for save in each.value]
    for (rank, one), (other_rank, other) in combinations(saves, 2):
        is_at_once = one["began"] < other["ended"] and other["began"] < one["ended"]
        if is_at_once and rank != other_rank and one["file"] == other["file"]:
            ranks = sorted({rank, other_rank})
            return Finding(
                f"{text.ranks(ranks)} save to {one['path']} at the same time ({one['line']}). Unless they write "
                "the same bytes, the file can end up corrupt",
                "save under `if dist.get_rank() == 0:` and then call `dist.barrier()`, or give each rank its own file.",
                identity="paths",
                ranks=text.runs(ranks),
            )
    return None


def _decide_on_shards(overview: facts.Overview) -> Finding | None:
    save = overview.postings[0].value
    if overview.posted > 1 or not save:
        return None
    state.lone_since = state.lone_since or overview.now
    if not overview.is_last and overview.now - state.lone_since < LIMITS.other_shards:
        return None
    return Finding(
        f"rank 0 has saved its shards to {save['path']} ({save['line']}), and no other rank is known "
        "to have done so. That is harmless if the job saves the rest later, or in another way",
        "save with `torch.distributed.checkpoint` on every rank, or first gather the whole model on every rank with "
        "`get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))`.",
        identity="shards",
    )


@PATCH.guard(Target("torch.serialization", "load", "f"))
def explain_a_failed_load(invocation: Invocation) -> Iterator[None]:
    yield
    error = invocation.error
    if not job.has_peers() or not isinstance(error, (RuntimeError, EOFError, OSError, pickle.UnpicklingError)):
        return
    path = _path(invocation["f"])
    writer = host.writer(path) if path else 0
    if writer:
        ranks = job.ranks_of_process(writer)
        PATCH.replace(
            error,
            f"torch.load at {callsite.user_line()} has failed on {text.printable(path)}, which "
            f"{text.ranks(ranks) if ranks else f'process {writer}'} still has open for writing",
            "call `dist.barrier()` on every rank between the save and the load.",
        )
