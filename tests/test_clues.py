"""What a message adds after a failure: how the suspect differs, and what the peers see of a path or of memory."""

import importlib
import importlib.util
import logging
import multiprocessing
import os
import re
import signal as signals
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from jobs import (
    HINTS,
    after,
    after_absent,
    alone,
    free_port,
    has,
    has_printed,
    is_logged,
    job,
    let_launch_first,
    load_the_data,
    needs_gpu,
    python,
    quiet,
    refused,
    said,
    signal,
    since,
    stalls_after,
    until,
)
from torch.nn.parallel import DistributedDataParallel as DDP

from pghardening.core import device, memory, reports
from pghardening.patches.ranks import _memory_errors, _profile, killed_rank
from pghardening.peers import exits, session
from pghardening.peers.analysis import differences
from pghardening.peers.records.profiles import Profile


def install(rank, version, size):
    site = Path(f"node{rank}/site-packages").resolve()
    (site / f"toolkit-{version}.dist-info").mkdir(parents=True)
    (site / "toolkit.py").write_text(f"import torch\ndef log(): torch.distributed.all_reduce(torch.ones({size}))")
    sys.path.insert(0, str(site))
    return importlib.import_module("toolkit")


@since(2, 4)
def test_a_mismatch_names_the_package_the_file_and_the_variables_and_no_secret_leaves_the_rank(tmp_path):
    def body(rank):
        is_odd, store = rank == 2, session.current.runner.store
        secrets = {f"TOKEN_{at}": f"hunter{is_odd}" for at in range(3)}  # an 8-bit digest may miss one
        os.environ.update(secrets, OMP_NUM_THREADS=str(1 + is_odd), LOCAL_RANK=str(is_odd), PER_PROCESS=f"{rank}")

        def spy(requests, perform=store._perform):
            with open(tmp_path / "store", "a") as file:
                print(requests, file=file)
            return perform(requests)

        store._perform = spy
        toolkit = install(rank, "2.4.0" if is_odd else "2.3.1", 1 + is_odd)
        let_launch_first(0, 1)
        toolkit.log()

    outcomes = refused(body, "Rank 2 differs from ranks 0, 1", world=3, env={"REPORT_DIR": str(tmp_path)})
    assert has(outcomes, "toolkit is 2.4.0, against 2.3.1", "OMP_NUM_THREADS is 2, against 1", "`TOKEN_")
    assert not has(outcomes, "LOCAL_RANK")
    everything = str(outcomes) + "".join(each.read_text() for each in tmp_path.iterdir())
    assert "Profile" in everything and "hunter" not in everything


def test_a_digest_has_8_bits_and_differs_between_runs(monkeypatch):
    digests = set()
    for run in range(50):
        monkeypatch.setattr(reports, "run", str(run))
        digests.add(_profile._digest("TOKEN", b"secret"))
    assert len(digests) > 30 and digests <= set(range(256))


def test_a_source_on_the_stack_is_compared_by_its_modules_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    toolkit = install(0, "1", 1)
    try:
        own = _profile.read(None, [(toolkit.log.__code__, 2)])
        Path(toolkit.__file__).write_text("edited")
        other = _profile.read(list(own.sources), [])
    finally:
        del sys.modules["toolkit"]
    assert differences.lines(1, own, {0: other})[1:] == ["    its copy of `toolkit.py` has other content"]


def test_a_profile_loads_no_lazy_module_or_value(tmp_path, monkeypatch):
    class Lazy:
        def __getattribute__(self, name):
            raise AssertionError(name)

    (tmp_path / "heavy.py").write_text("raise AssertionError('loaded')")
    spec = importlib.util.spec_from_file_location("heavy", tmp_path / "heavy.py")
    heavy, light = importlib.util.module_from_spec(spec), ModuleType("light")
    importlib.util.LazyLoader(spec.loader).exec_module(heavy)
    light.__version__ = Lazy()
    with monkeypatch.context() as patched:
        for name, module in (("heavy", heavy), ("light", light), ("proxy", Lazy())):
            patched.setitem(sys.modules, name, module)
        assert _profile.read(["heavy heavy.py"], []).sources


def test_what_varies_among_the_others_or_is_not_imported_is_no_difference():
    suspect = Profile({"wandb": "1"}, other_variables={"SEAT": 1})
    assert not differences.lines(0, suspect, {rank: Profile(other_variables={"SEAT": 1 + rank}) for rank in (1, 2)})


@since(2, 4)
@pytest.mark.parametrize("env", [{}, HINTS])
def test_another_release_alone_is_a_hint(env):
    def body(rank):
        torch.__version__ = f"{torch.__version__}.{rank}"
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=rank)
        until(lambda: not env or is_logged("different releases"))
        dist.barrier()
        dist.destroy_process_group()

    port = free_port()
    assert len(said(job(body, init=False, env=env))) == len(env)


@since(2, 4)
def test_a_drift_names_the_optimizers_setting():
    def body(rank, decay):
        model = DDP(torch.nn.Linear(2, 1))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=decay)
        for step in range(8):
            model(torch.ones(2) * (rank + step)).sum().backward()
            optimizer.step()

    (warning,) = said(job(lambda rank: body(rank, 0.5 * rank)))
    assert has(warning, r"differ in `weight_decay` \(0 on rank 0; 0.5 on rank 1\)\n", "Fix: give every rank the same")
    quiet(lambda rank: body(rank, 0.5))


def failure_of_rank_1(act, before=lambda rank: None):
    """Returns what rank 0 reads in its error."""

    def body(rank):
        before(rank)
        dist.barrier()
        try:
            act() if rank else dist.barrier()
        finally:
            dist.destroy_process_group()

    return job(body)[0].value


def on_its_own_disk(rank):
    os.mkdir(f"node{rank}")
    os.chdir(f"node{rank}")
    Path(f"part{rank}").touch()


@pytest.mark.parametrize(
    ("before", "act", "words"),
    [
        (on_its_own_disk, Path("part0").read_text, "(?s)`part0` exists for rank 0, and not.*Fix: use a folder that"),
        (lambda _: signal("new"), lambda: os.rename("old", "new"), "(?s)renamed already.*Fix: if every rank renames"),
        (lambda _: os.makedirs("out", exist_ok=True), lambda: os.mkdir("out"), "(?s)during this run.*exist_ok=True"),
        (lambda _: None, lambda: os.remove("old"), "(?s)missing for rank 0 too.*Fix: if every rank removes"),
        (lambda rank: os.symlink("gone", f"link{rank}"), Path("link1").read_text, "a link whose target"),
        (lambda _: None, lambda: subprocess.run(["no_such_tool"]), r"(?s)\A(?!.*missing for).*mend that error"),
        (lambda _: None, Path("typo").read_text, "(?s)`typo` is missing for rank 0 too.*Fix: mend that error"),
    ],
)
def test_the_peers_are_asked_about_a_path(before, act, words):
    assert has(failure_of_rank_1(act, before), words)


@pytest.mark.parametrize(
    ("error", "kills", "words"),
    [
        ("DataLoader worker (pid 7) is killed by signal: Bus error.", 0, "/dev/shm holds 64 MiB.*--shm-size"),
        ("DataLoader timed out after 15 seconds", 0, "/dev/shm holds 64 MiB.*--shm-size"),
        ("DataLoader worker (pid 7) is killed by signal: Killed.", 0, "counted no kill for memory.*enforces"),
        ("DataLoader worker (pid 7) is killed by signal: Killed.", None, "kills for memory can't be read"),
        ("DataLoader worker (pid(s) 7) exited unexpectedly", 2, "killed 2 for memory.*less host memory"),
        ("out of resource: shared memory, Required: 131072, Hardware limit: 101376", 0, "None"),
    ],
)
def test_a_loaders_error_gets_the_hosts_facts(error, kills, words, monkeypatch):
    monkeypatch.setattr(memory.shutil, "disk_usage", lambda _: SimpleNamespace(total=64 << 20, free=1 << 20))
    monkeypatch.setattr(_memory_errors.job, "oom_kills", lambda: kills)
    assert has(_memory_errors.clues(RuntimeError(error)), words)


@pytest.mark.parametrize(("kills", "words"), [(None, "can't be read"), (0, "counted no kill"), (2, "meanwhile: 2")])
def test_a_sigkill_gets_the_count_of_kills_only_if_there_is_one(kills, words):
    lines = []
    assert killed_rank._advise("SIGKILL", lines, kills) and has(lines[0], words)


def test_a_sigbus_gets_the_size_of_shared_memory():
    lines = []
    assert "--shm-size" in killed_rank._advise("SIGBUS", lines, 0) and has(lines, "/dev/shm holds")


@needs_gpu
def test_running_out_of_gpu_memory_names_the_buckets_and_their_fix_saves_that_much():
    def body(rank, is_mended):
        model = DDP(torch.nn.Linear(1024, 4096, bias=False).cuda(), gradient_as_bucket_view=is_mended)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            model(torch.ones(1, 1024, device="cuda")).sum().backward()
            optimizer.step()
            torch.cuda.synchronize()
        dist.barrier()
        try:
            torch.empty(1 << 50, dtype=torch.uint8, device="cuda") if rank else None
        except torch.OutOfMemoryError as error:
            return torch.cuda.memory_allocated(), _memory_errors.clues(error)
        finally:
            signal("tried") if rank else after("tried")

    (before, clues), (later, other_clues) = (
        job(partial(body, is_mended=each), gpu="nccl")[1].value for each in (False, True)
    )
    assert has(
        clues, "buckets take 16 MiB", "gradient_as_bucket_view=True", r"GPU was \d+ MiB, against .* rank 0 by the end"
    )
    assert before - later == 16 << 20 and not has(other_clues, "bucket")


@needs_gpu
def test_running_out_of_gpu_memory_names_the_other_ranks_contexts():
    def body(rank):
        torch.ones(1, device="cuda:0")
        dist.barrier()
        clues = None if rank else _memory_errors.clues(RuntimeError("CUDA out of memory"))
        after("asked") if rank else signal("asked")
        return clues

    assert has(job(body, gpu="nccl")[0].value, "cuda:0, also holds a CUDA context of rank 1", "set_device")


def test_running_out_on_another_gpu_is_called_so(monkeypatch):
    monkeypatch.setattr(_memory_errors.job, "devices", lambda: [torch.device("cuda", 1)])
    clues = _memory_errors.clues(
        RuntimeError("CUDA out of memory. Tried to allocate 8 GiB. GPU 0 has a total capacity")
    )
    assert has(clues, "ran out on cuda:0, while its calls are on cuda:1")


@needs_gpu
def test_a_rank_that_is_exiting_does_not_ask_the_driver():
    def body(rank):
        dist.all_reduce(torch.ones(1, device="cuda"))
        before = device.contexts()
        device.stop(is_ending=True)
        return bool(before), device.contexts()

    assert [each.value for each in job(body, gpu="nccl")] == [(True, [])] * 2


def test_work_that_blocks_holds_up_no_exit_hook():
    script = """
import atexit, threading
from pghardening.core import background
background.Reserve()
atexit.register(lambda: print(background.within(60, int), background.within(0.1, threading.Event().wait)))
"""
    assert python("-c", script).stdout == "0 None\n"


# Errors that never reach the top of the main thread

SCRIPT = """
import logging, multiprocessing, os, sys, threading, pghardening, torch.distributed as dist
rank = int(not os.fork())

def main():
    dist.init_process_group("gloo", "tcp://127.0.0.1:{port}", world_size=2, rank=rank)
    dist.barrier()
    1 / (1 - rank)
    dist.barrier()

def logged_and_exited():
    try:
        main()
    except Exception as error:
        print(error, file=sys.stderr)
        sys.exit(1)

def in_a_thread():
    trainer = threading.Thread(target=main)
    trainer.start()
    trainer.join()

def in_a_subclass():
    type("Worker", (multiprocessing.get_context("fork").Process,), dict(run=staticmethod(main)))().start()

def survived():
    try:
        logged_and_exited() if rank else None
    except SystemExit:
        pass
    dist.init_process_group("gloo", "tcp://127.0.0.1:{port}", world_size=2, rank=rank) if not rank else None
    dist.barrier() if not rank else None
    dist.barrier()
    os.write(1, b"done")

{way}()
"""


@pytest.mark.parametrize("way", ["logged_and_exited", pytest.param("in_a_thread", marks=since(2, 4)), "in_a_subclass"])
def test_it_is_still_the_first_failure(way):
    log = python("-c", SCRIPT.format(port=free_port(), way=way)).stderr
    assert has(log, r"first_failure\]: rank 1 \(.+\) failed first.*ZeroDivisionError"), log


def test_an_exit_that_is_caught_is_no_failure(tmp_path):
    ran = python("-c", SCRIPT.format(port=free_port(), way="survived"), env={"PGHARDENING_REPORT_DIR": str(tmp_path)})
    assert has_printed(ran, "donedone") and "pghardening" not in ran.stderr, ran
    assert not list(tmp_path.iterdir())


def test_an_exit_from_a_signal_handler_adopts_no_error_and_a_child_looks_as_on_stock():
    class Child(multiprocessing.get_context("fork").Process):
        def run(self):
            sys.exit("run" in vars(self))

    def body():
        signals.signal(signals.SIGTERM, lambda *_: sys.exit(143))
        with pytest.raises(SystemExit) as caught:
            try:
                raise TimeoutError
            except TimeoutError:
                signals.raise_signal(signals.SIGTERM)
        child = Child()
        child.start()
        child.join()
        return exits.error_behind(caught.value), child.exitcode

    assert alone(body).value == (None, 0)


# Rank 0's log


@since(2, 4)
@pytest.mark.parametrize("others", ["muted", "apart", "sharing"])
def test_rank_0_logs_its_own_hang_unless_that_log_has_it(others):
    def body(rank):
        logger = logging.getLogger("pghardening")
        if others == "muted" and rank:
            logger.setLevel(logging.ERROR)
        if others == "sharing":
            logger.handlers[:] = [logging.FileHandler("log9")]
        after_absent(0) if rank else load_the_data(until_logged="Turn off")
        if others == "apart" and rank == 0:  # the report reaches rank 0 only after rank 1 has logged it
            until(lambda: is_logged("Turn off", [0]))
        with stalls_after(1.5):
            dist.barrier()
        shared = Path("log9")
        return shared.read_text() if shared.exists() else ""

    outcomes = job(body)
    logs = [outcomes[0].value] if others == "sharing" else [each.log for each in outcomes]
    counts = [len(re.findall(r"pghardening inspect 127.0.0.1:\d+", each)) for each in logs]
    assert counts == {"muted": [1, 0], "apart": [1, 1], "sharing": [1]}[others], outcomes
