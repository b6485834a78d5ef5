from __future__ import annotations

import os
import time
from datetime import timedelta
from typing import Any, Iterator

from ...core.guards import Invocation
from ...core.patch import Harm, Patch
from ...core.upstream import c10d, dist
from . import _meeting as meeting

PATCH = Patch(
    __name__,
    harm=Harm.HANG,
    symptom="`init_process_group` hangs or fails to connect on a store that was used before, "
    "as after `destroy_process_group` or a restart.",
    cause="Group names start again from 0, so a rank that is early reads its peers' old addresses.",
    remedy="On a store that patched ranks have used, the ranks wait for each other, and their groups meet under a "
    "new prefix. If one does not answer in time, all go on as upstream does.",
    affected="torch 2.4, 2.13, 2.14 and 2.16. The patch needs 2.4 or later.",
    link="https://github.com/pytorch/pytorch/issues/119196",
    order=-1,  # other patches must see the new store
)

_LONGEST_WAIT = timedelta(seconds=60)


@PATCH.probe
def probe(module: Any) -> None:
    meeting.check_release()


@PATCH.guard(meeting.CONNECT)
def leave_old_addresses_behind(invocation: Invocation) -> Iterator[None]:
    store, rank, size = invocation["store"], invocation["group_rank"], invocation["group_size"]
    # The ranks of a fake or a reconfigurable group don't start together.
    is_alone = size < 2 or "fake" in str(invocation["backend"]) or invocation["enable_reconfigure"]
    if dist.group.WORLD in meeting.moved_stores and store is c10d._get_default_store():
        invocation["store"] = meeting.default_store()
        return
    if invocation["global_ranks_in_group"] or is_alone:
        return
    keys = meeting.corner(store, f"{PATCH.name}/{invocation['group_name']}")
    wait = min(_LONGEST_WAIT, (invocation["timeout"] or _LONGEST_WAIT) / 2)
    try:
        token = _roll_call(keys, rank, size, wait) if keys is not None and _was_used(keys, rank, size) else None
    except RuntimeError:  # upstream reports a store that is down, if it needs it
        return
    if not token:
        return
    PATCH.fired += 1
    invocation["store"] = dist.PrefixStore(token, store)
    yield
    if not invocation.error:  # only the groups move: the job must find its own keys where it left them
        group, meeting.moved_stores[invocation.result[0]] = invocation.result
        _set_store(group, dist.PrefixStore(f"{invocation['group_name']}/", store))


def _set_store(group: Any, store: Any) -> None:
    if group in c10d._world.pg_map:
        c10d._world.pg_map[group] = c10d._world.pg_map[group][0], store


def _leave_the_move_to_upstream() -> None:
    """After disable(), this rank's new groups must still meet its peers'."""
    while meeting.moved_stores:
        _set_store(*meeting.moved_stores.popitem())


PATCH.tear_downs.append(_leave_the_move_to_upstream)


def _was_used(keys: Any, rank: int, size: int) -> bool:
    """Whether a whole job of patched ranks has started here. A first start, or a mixed job's, waits for nobody."""
    if keys.check(["used"]):
        return not keys.check(["given up"])
    if keys.add(f"starts/{size}/{rank}", 1) == 1 and keys.add(f"ranks/{size}", 1) == size:
        keys.set("used", "1")
    return False


def _roll_call(keys: Any, rank: int, size: int, wait: timedelta) -> str | None:
    """The new prefix, on all ranks or on none. Rank 0 draws it, so nothing left by a dead rank can count."""
    token = "" if rank else os.urandom(8).hex()
    if token:
        keys.set("offer", token)
    for _ in _attempts(wait, size):
        if (token and keys.check([f"{token}/verdict"])) or keys.check(["given up"]):
            break
        if rank == 0 and keys.add(f"{token}/present", 0) == size - 1:
            keys.compare_set(f"{token}/verdict", "", "all")
            break
        offer = keys.get("offer").decode() if rank and keys.check(["offer"]) else token
        if offer != token and not keys.check([f"{offer}/verdict"]):
            token = offer
            keys.add(f"{token}/present", 1)
    if token and keys.compare_set(f"{token}/verdict", "", "not all") == b"all":
        return token
    keys.set("given up", "1")  # so that a job with an unpatched newcomer waits only once
    return None


def _attempts(wait: timedelta, size: int) -> Iterator[None]:
    """Polls, because the store's own wait logs a warning when it ends. A large job polls less often."""
    deadline = time.monotonic() + wait.total_seconds()
    while time.monotonic() < deadline:
        yield
        time.sleep(max(0.01, size / 5000))
