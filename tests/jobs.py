"""Runs test bodies on real ranks. A fault that pghardening swallowed fails the test."""

import logging
import os
import re
import subprocess
import sys
import threading
import time
import warnings
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pghardening
from pghardening.core.patch import load_patches
from pghardening.core.upstream import torch_release
from pghardening.peers import session
from pghardening.testbed.ranks import free_port, run_ranks

STANDINS = Path(__file__).parent / "standins"
HINTS = {"HINTS": "on"}  # as a job's `env`


def since(*release):
    return pytest.mark.skipif(torch_release() < release, reason=f"needs torch {'.'.join(map(str, release))}")


def needs(library):
    return pytest.mark.skipif(not find_spec(library), reason=f"needs {library}")


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")

# This count leaves CUDA uninitialised, so that forked ranks can use it.
HAS_GPU = torch_release() >= (2, 4) and torch.cuda.device_count() > 0
IS_EMULATED = find_spec("emugpu") is not None
needs_gpu = pytest.mark.gpu  # conftest.py skips these tests where there is none


def gpu_of(rank):
    return torch.device("cuda", rank % torch.cuda.device_count())


def configure_nccl(rank, world):
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    if torch.cuda.device_count() < world:  # NCCL lets ranks share a GPU only if it takes them for different hosts
        os.environ["NCCL_HOSTID"] = f"rank{rank}"


def take_gpu(rank, world):
    configure_nccl(rank, world)
    torch.cuda.set_device(gpu_of(rank))
    torch.ones(1, device="cuda")  # the first use takes seconds


def unlock_the_driver():
    """For a test in which the host must run on, or NCCL's watchdog must act, while the device is stuck."""
    os.environ.update(EMU_SYNC_LOCKS="0", EMU_LAZY_LOADING="0")


def keep_the_device_busy(duration):
    if IS_EMULATED:
        import_module("emugpu").keep_busy(duration)
    else:
        torch.cuda._sleep(int(duration * 1.5e9))


def host_syncs(act):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        act()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


def until(condition, limit=90):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def signal(name):
    """Ranks share their working folder, so a file there tells of a moment without a collective."""
    Path(name).touch()


def after(name):
    until(Path(name).exists)


def is_logged(fact, ranks=None):
    """Whether the log of each of these ranks has the fact, or else the log of any rank."""
    if ranks is None:
        return any(has(each.read_text(), fact) for each in Path().glob("log[0-9]*"))
    return all(has(Path(f"log{rank}").read_text(), fact) for rank in ranks)


def load_the_data(until_logged=None):
    """Keeps this rank away from its peers until some rank has logged that, or else for good."""
    logged = threading.Event()
    if until_logged:  # on another thread, so that this one's stack stays the same
        threading.Thread(target=lambda: (until(lambda: is_logged(until_logged)), logged.set()), daemon=True).start()
    signal(f"absent{dist.get_rank()}")
    assert logged.wait(300)


def leave_once(condition):
    """Ends this rank then, even if it is stuck in a call or in its device."""
    threading.Thread(target=lambda: (until(condition), os._exit(0)), daemon=True).start()


def after_absent(*ranks):
    for rank in ranks:
        after(f"absent{rank}")


def let_launch_first(*firsts):
    """Every rank calls this. The others then go on only once those ranks have been let into their next launch."""
    rank, calls = dist.get_rank(), session.current.machine.calls
    before = calls.last
    if rank in firsts:
        waiting = threading.Thread(target=lambda: (until(lambda: calls.last is not before), signal(f"launched{rank}")))
        waiting.daemon = True
        waiting.start()
    else:
        for first in firsts:
            after(f"launched{first}")


def until_published():
    """Waits until the peers can read how far this rank has come."""
    machine = session.current.machine
    until(lambda: machine.calls.last.describe() in machine.publisher.published)


@contextmanager
def stalls_after(limit):
    """Shortens the stall time for one wait, so that a slow start or end of the test draws no report."""
    me = session.current.machine.me
    usual, me.checks = me.checks, me.checks._replace(stall_seconds=limit)
    yield
    me.checks = usual


def hasty_group():
    """Returns a group, and a function that shortens its timeout once the calls that must succeed are over."""
    dist.barrier()
    if torch_release() < (2, 10):  # there, Gloo keeps the timeout that a group was made with
        return dist.new_group(timeout=seconds(6)), lambda: None
    group, set_timeout = dist.new_group(), getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    return group, lambda: set_timeout(seconds(1.5), group)


def seconds(count):
    return timedelta(seconds=count)


def record(name):
    return next(each for each in pghardening.status() if each.name == name)


def _show_messages():
    """pytest's capture does not reach out of a forked child."""
    warnings.resetwarnings()
    warnings.showwarning = lambda message, kind, *_: print(f"{kind.__name__}: {message}", file=sys.stderr)
    logging.getLogger("pghardening").handlers[:] = [logging.StreamHandler(sys.stderr)]
    logging.getLogger("pghardening").handlers[0].addFilter(lambda each: not getattr(each, "is_shown_elsewhere", False))
    logging.getLogger("pghardening").propagate = False


class _Evidence:
    """Shows whether the checks of this rank have run."""

    def __init__(self):
        self._sessions, self._has_had_peers = [], False
        start, connect = session.Session.start, dist.distributed_c10d._update_default_pg

        def note_the_session(opened, *args):
            start(opened, *args)
            self._sessions.append((opened.runner.store, opened.machine.me))

        def note_the_group(group):
            self._has_had_peers |= group is not None and group.size() > 1
            connect(group)

        session.Session.start = note_the_session
        dist.distributed_c10d._update_default_pg = note_the_group

    def gap(self, must_compare):
        """Says what has gone unchecked, if anything."""
        if not self._sessions and (must_compare or self._has_had_peers):
            return "there was no session"
        if not self._sessions and not any(each.is_on for each in load_patches().values()):
            return "pghardening is off"
        for store, me in self._sessions:
            if not store.requests:
                return "the store was never reached"
            if me.unchecked:
                return "; ".join(me.unchecked.values())
        return ""


def job(
    body,
    world=2,
    mode="on",
    env=None,
    bare=(),
    tcp=True,
    timeout=60,
    deadline=120,
    grace=30,
    init=True,
    faulty=False,
    gpu=None,
    unawaited=(),
):
    """Runs `body(rank)`, on Gloo unless `gpu` names a backend for ranks that each take a GPU.

    `env` maps variables, without their prefix, to values; or is a function of the rank.
    """
    port = free_port()

    def rank_main(rank, folder):
        _show_messages()
        extra = env(rank) if callable(env) else env or {}
        os.environ.update({f"PGHARDENING_{name}": value for name, value in extra.items()}, PGHARDENING=mode)
        os.chdir(folder)
        evidence = _Evidence()
        if rank not in bare:
            pghardening.enable()
        if gpu:
            take_gpu(rank, world)
        if init:
            method = f"tcp://127.0.0.1:{port}" if tcp else f"file://{folder}/store"
            dist.init_process_group(gpu or "gloo", method, seconds(timeout), world, rank)
        result = body(rank)
        if init and dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        return result, evidence.gap(must_compare=init and world > 1)

    outcomes = run_ranks(rank_main, world, deadline, grace, unawaited)
    for outcome in outcomes:
        if outcome.ending == "returned":
            outcome.value, outcome.gap = outcome.value
    assert faulty or not any("internal fault" in outcome.log for outcome in outcomes), outcomes
    return outcomes


def alone(body, **options):
    """Runs `body()` in one forked process, without a process group."""
    (outcome,) = job(lambda rank: body(), world=1, init=False, **options)
    assert outcome.ending == "returned", outcome
    return outcome


def values(outcomes):
    assert all(outcome.ending == "returned" for outcome in outcomes), outcomes
    return [outcome.value for outcome in outcomes]


def said(outcomes):
    """Every warning and log message of ours. Each rank has a log of its own, so rank 0's repeats are left out."""
    pattern = re.compile(r"pghardening\[.*?(?:=off|after about \d+ s)", re.S)
    first, *others = [pattern.findall(each.log) for each in outcomes]
    others = [message for messages in others for message in messages]
    return [each for each in first if each not in others or len(set(others)) < len(others)] + others


def quiet(body, unchecked=None, is_enabled_late=False, **options):
    """For a correct job: returns each rank's result. It fails on any message, and if the checks have not run.

    `unchecked` is a pattern for what may go unchecked. A `bare` rank has no checks, unless it `is_enabled_late`.
    """
    outcomes = job(body, **options)
    assert not any("pghardening[" in outcome.log for outcome in outcomes), outcomes
    results = values(outcomes)
    if options.get("mode") != "off":
        unpatched = () if is_enabled_late else options.get("bare", ())
        gaps = [each.gap for rank, each in enumerate(outcomes) if rank not in unpatched]
        assert all(not gap or (unchecked and has(gap, unchecked)) for gap in gaps), gaps
    return results


def repaired(patch_name, body, **options):
    """Returns each rank's result. Only that patch speaks, with its one log line a rank."""
    outcomes = job(body, **options)
    speakers = [re.findall(r"(\w*: )?pghardening\[(\w+)\]", each.log) for each in outcomes]
    assert any(speakers) and all(each in ([], [("", patch_name)]) for each in speakers), outcomes
    return values(outcomes)


def has(text, *facts):
    return all(re.search(fact, str(text)) for fact in facts)


def refused(body, *facts, everywhere=False, absent=(), **options):
    """One rank (or each) raises a HardeningError with all the facts. None dies, and only the `absent` ones go on."""
    outcomes = job(body, **options, unawaited=absent)
    matches = [outcome.ending == "refused" and has(outcome.value, *facts) for outcome in outcomes]
    assert (all if everywhere else any)(matches), outcomes
    assert all(rank in absent or each.ending not in ("died", "hung") for rank, each in enumerate(outcomes)), outcomes
    return outcomes


def error_of(call, *args, **kwargs):
    with pytest.raises(pghardening.HardeningError) as caught:
        call(*args, **kwargs)
    return caught.value


def python(*arguments, env=None, **options):
    path = os.pathsep.join(filter(None, [str(STANDINS), os.environ.get("PYTHONPATH")]))  # the emulator may be on it
    environment = {**os.environ, "PYTHONPATH": path, **(env or {})}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
        **options,
    )


def pair(*shape):
    return [torch.zeros(*shape), torch.zeros(*shape)]


def has_printed(ran, expected):
    """Whether that is all of its output. From torch 2.8 to 2.10, Gloo prints pieces of its own in between."""
    if not (2, 8) <= torch_release() <= (2, 10):
        return ran.stdout == expected
    pieces = r"\[Gloo\] Rank | is connected to | peer ranks\. |Expected number of connected peer ranks is : |\d|\n"
    return re.sub(pieces, "", ran.stdout) == re.sub(pieces, "", expected)
