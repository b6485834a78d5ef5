"""Helpers shared by the patches of the object calls, such as all_gather_object."""

from __future__ import annotations

from typing import Any

from ..core.patch import NotNeeded
from .call import Call


def probe(module: Any) -> None:
    if not any(name.endswith("_object_list") for name in vars(module)):
        raise NotNeeded("this release has no object calls")


def only_sends(call: Call) -> bool:
    return call.kind == "send_object_list" or (call.kind == "broadcast_object_list" and call.is_root)


def senders(call: Call, count: int, any_source: Any = "?") -> list[Any]:
    """Returns the global rank that each of `count` received objects comes from."""
    if call.kind in ("all_gather_object", "gather_object"):
        return call.group.members
    return [any_source if call.peer is None else call.peer] * count
