from __future__ import annotations

import re
import threading
import zlib
from dataclasses import dataclass, field
from typing import Any, Iterator

from ...core import text
from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...core.upstream import dist, torch
from ...ranks import facts
from . import _toy as toy
from . import _upstream as upstream
from ._digests import digest

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="Ranks save different values under one key, such as a generator's state or a hand-made shard, and all "
    "resume with one rank's.",
    cause="`dcp.save` takes equal keys for replicas, and writes only one of them.",
    remedy="Compares digests between ranks and warns, once the checkpoint is written. Modules' buffers may differ.",
    affected="torch 2.4, 2.13 and 2.16.",
    link="https://github.com/pytorch/pytorch/issues/120356",
)
facts.used_by(PATCH)
PATCH.probe(upstream.probe)

_MOST_KEYS = 1024
# Notes on the save itself, of which any rank's will do.
_NOTE = re.compile(r"(^|[._])(time|timestamp|elapsed|seconds|date|at|host|hostname|pid|loss|rank|device)$", re.I)
_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_buffers: set[tuple[str, ...]] = set()  # the ends of their names
_now = threading.local()


@dataclass
class _Save:
    group: Any
    keys: dict[str, str] | None = None  # by their short form, once this rank has published
    differing: dict[str, list[int]] = field(default_factory=dict)


@PATCH.guard(upstream.SAVE)
def report(invocation: Invocation) -> Iterator[None]:
    planner = invocation["planner"]
    is_default = planner is None or upstream.inherits(planner, "DefaultSavePlanner", "create_global_plan")
    if not (upstream.is_shared(invocation) and is_default):
        return
    save = _now.save = _Save(invocation["process_group"])
    yield
    _now.save = None
    if save.keys is None:  # all must publish equally often
        facts.publish(save.group, PATCH.name, None)
    if save.differing and not invocation.error:
        keys, others = sorted(save.differing), {rank for ranks in save.differing.values() for rank in ranks}
        PATCH.warn(
            f"dcp.save wrote only one rank's value for {text.listing(keys)}, but rank {upstream.rank()} and "
            f"{text.ranks(others)} hold different ones. Every rank will resume with the same",
            "put the rank in the key, as in f'rng{rank}', or make a sharded tensor a DTensor.",
            once=tuple(keys),
        )


def _end(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)[-2:]


@PATCH.guard(Target("torch.nn.modules.module", "Module._save_to_state_dict", "self destination prefix"))
def note_buffers(invocation: Invocation) -> None:
    """A state dict doesn't tell them from weights. Running statistics differ by rank, and any rank's will do."""
    for name in invocation["self"]._buffers.keys():  # noqa: SIM118 (a ScriptModule's has no __iter__)
        _buffers.add(_end(f"{invocation['prefix']}{name}"))


def _should_agree(key: str, value: Any) -> bool:
    if _end(key) in _buffers or _end(key)[-1:] in _buffers:
        return False
    if upstream.is_dtensor(value):
        return any(each.is_replicate() or each.is_partial() for each in value.placements)
    if hasattr(value, "local_shards") or hasattr(value, "global_shape"):
        return False
    is_scalar = isinstance(value, (str, int, float)) or getattr(value, "ndim", None) == 0
    return not (is_scalar and _NOTE.search(key))


@PATCH.guard(Target(upstream.PLANNERS, "DefaultSavePlanner.create_local_plan", "self"))
def publish(invocation: Invocation) -> Iterator[None]:
    yield
    save, planner = getattr(_now, "save", None), invocation["self"]
    if not save or save.keys is not None or invocation.error:
        return
    save.keys, digests = {}, {}
    place, size = dist.get_rank(save.group), dist.get_world_size(save.group)
    # In a large job: neighbours, and ranks that lie apart along each dimension of a mesh.
    is_heard = place < 8 or place & (place - 1) == 0 or place == size - 1 or planner.is_coordinator
    has_own_items = not upstream.inherits(planner, "DefaultSavePlanner", "create_local_plan", "lookup_object")
    try:
        items = planner.plan.items if is_heard and not has_own_items else []
        items = [item for item in items if _should_agree(item.index.fqn, planner.state_dict[item.index.fqn])]
        # Objects first, and an optimizer last.
        items.sort(key=lambda item: (".state." in item.index.fqn, item.tensor_data is not None))
        for item in items[:_MOST_KEYS]:
            key = item.index.fqn
            short = f"{zlib.crc32(ascii((key, tuple(item.index.offset or ()))).encode()):x}"
            save.keys[short], digests[short] = key, digest(planner.state_dict[key])
    finally:
        facts.publish(save.group, PATCH.name, digests)


@PATCH.guard(Target(upstream.PLANNERS, "DefaultSavePlanner.create_global_plan", "self"))
def compare(invocation: Invocation) -> None:
    save = getattr(_now, "save", None)
    found = facts.collect(save.group, PATCH.name) if save and save.keys else {}
    own = found.get(upstream.rank()) or {}
    for rank, digests in found.items():
        for short, value in (digests or {}).items():
            if save and value and own.get(short) not in (None, 0, value):
                save.differing.setdefault(save.keys[short], []).append(rank)


@PATCH.reproduction
def reproduce(rank: int) -> None:
    with toy.folder() as path:
        toy.dcp().save({"seed": torch.tensor(1 - rank)}, checkpoint_id=path)
    assert rank, "the ranks saved the seeds 1 and 0 under one key, and one of them is lost"
