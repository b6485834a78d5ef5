"""How a job ends after a refusal, and what the job's signal handlers and threads see of pghardening."""

import gc
import os
import signal
import sys
import threading
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from jobs import after, alone, error_of, free_port, has, job, python, quiet, said, since, until, values
from jobs import signal as mark

from pghardening.core import background
from pghardening.core.modules import models_that_hold
from pghardening.peers import session
from pghardening.peers.protocol import channel

SCRIPT = """
import atexit, os, sys, threading, time, torch, torch.distributed as dist
launched, launching = os.pipe()
rank = int(not (child := os.fork()))
notes = open(f"notes{{rank}}", "w")  # never closed or flushed by the script
atexit.register(notes.write, "the hook ran")
import pghardening
dist.init_process_group("gloo", "tcp://127.0.0.1:{port}", world_size=2, rank=rank)
dist.barrier()

def mismatch():
    os.read(launched, 1)
    dist.all_reduce(torch.ones(4 + rank))

if rank == 0:
    work = dist.all_reduce(torch.ones(4), async_op=True)
    os.write(launching, b"!")
    open("status1", "w").write(str(os.wait()[1] >> 8))
else:
{ending}
"""
ENDINGS = {
    "a thread": ("    threading.Thread(target=mismatch).start()", "1"),
    "an exit hook": ("    atexit.register(mismatch)", "1"),
    "an except block": ("    try: mismatch()\n    except RuntimeError: dist.destroy_process_group()", "1"),
    "a retry": ("    try: mismatch()\n    except RuntimeError: dist.all_reduce(torch.ones(4))", "0"),
}


@since(2, 4)
@pytest.mark.parametrize("place", ENDINGS)
def test_only_a_mended_refusal_ends_with_status_0_and_hooks_and_files_are_kept(place, tmp_path):
    ending, status = ENDINGS[place]
    ran = python("-c", SCRIPT.format(port=free_port(), ending=ending), cwd=tmp_path)
    assert (tmp_path / "status1").read_text() == status, ran.stderr
    assert (tmp_path / "notes1").read_text() == "the hook ran"


@since(2, 4)
@pytest.mark.parametrize("tcp", [False, True])
def test_a_handler_runs_after_the_launch_that_its_signal_came_in(tcp):
    def body(rank):
        store, main, seen = session.current.runner.store, threading.current_thread(), []

        def give_up(*_):
            seen.append(session.current.machine.calls.last.stage)
            raise TimeoutError("the job's own deadline")

        def signalled(requests, perform=store._perform):
            if threading.current_thread() is main and not seen:
                signal.raise_signal(signal.SIGUSR1)
            return perform(requests)

        signal.signal(signal.SIGUSR1, give_up)
        store._perform, total = signalled, torch.ones(1)
        with pytest.raises(TimeoutError, match="own deadline"):
            dist.all_reduce(total)
        until(lambda: total.item() == 2)
        return seen, signal.getsignal(signal.SIGUSR1) is give_up, store.down

    assert quiet(body, tcp=tcp) == [(["launched"], True, "")] * 2


@since(2, 4)
def test_a_handler_does_not_run_between_ddps_buckets():
    def body(rank):
        layers = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(4)))
        model, launches = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1), []
        for _ in range(3):
            model(torch.ones(1, 600)).sum().backward()
        calls, machine = session.current.machine.calls.last.channel, session.current.machine

        def signalled(entry, made=machine.launch_made):
            if not launches:
                os.kill(os.getpid(), signal.SIGUSR1)
            made(entry)

        signal.signal(signal.SIGUSR1, lambda *_: launches.append(calls.position))
        machine.launch_made, before = signalled, calls.position
        model(torch.ones(1, 600)).sum().backward()
        return calls.position - before > 1, launches == [calls.position]

    assert quiet(body) == [(True, True)] * 2


def test_the_job_meets_no_thread_of_ours():
    def body(rank):
        dist.barrier()
        return threading.enumerate() == [threading.current_thread()]

    assert quiet(body) == [True] * 2


@since(2, 4)
@pytest.mark.parametrize(("words", "count"), [("", 1), ("pghardening", 0)])
def test_only_a_filter_that_names_pghardening_hides_a_finding_between_ranks(words, count):
    def body(rank):
        warnings.filterwarnings("ignore", words)
        dist.broadcast(torch.ones(4, dtype=torch.int32 if rank else torch.float32), 0)

    outcomes = job(body)
    assert (values(outcomes), len(said(outcomes))) == ([None, None], count)


@since(2, 4)
def test_a_job_of_many_calls_keeps_one_connection_and_its_memory_and_keys_flat():
    def body(rank):
        store, counts, channel.LOG_LENGTH = dist.distributed_c10d._get_default_store(), [], 64
        group = dist.new_group()
        for turn in range(2):
            for size in range(250):
                dist.all_reduce(torch.ones(1 + 250 * turn + size), group=group)
            until(lambda: store.num_keys() < 300)
            counts.append(
                (len(session.current.machine.calls.last.channel.log.entries), len(os.listdir("/proc/self/fd")))
            )
        return counts[0] == counts[1]

    assert quiet(body) == [True] * 2


@since(2, 13)
def test_a_refusal_inside_a_batch_leaves_no_coalescing_open():
    def body(rank):
        def batch():
            with dist.distributed_c10d._coalescing_manager():
                dist.broadcast(torch.ones(1), 7)

        error_of(batch)
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert quiet(body) == [2, 2]


@since(2, 13)
def test_symbolic_tracing_of_a_collective_is_no_fault():
    from torch.fx.experimental.proxy_tensor import make_fx

    def reduce(tensor):
        dist.all_reduce(tensor)
        return tensor

    assert quiet(lambda rank: "allreduce" in make_fx(reduce, tracing_mode="symbolic")(torch.ones(3)).code) == [True] * 2


def test_a_relative_report_folder_in_a_deleted_directory(tmp_path):
    code = "import os; os.rmdir(os.getcwd()); import pghardening; print('imported')"
    (tmp_path / "gone").mkdir()
    ran = python("-c", code, cwd=tmp_path / "gone", env={"PGHARDENING_REPORT_DIR": "reports"})
    assert ran.stdout == "imported\n", ran.stderr


def test_the_jobs_own_error_may_sound_like_a_lost_peer():
    def body(rank):
        dist.barrier()
        if rank:
            try:
                raise RuntimeError("Connection reset by peer, while reading shard 7")
            finally:
                dist.destroy_process_group()
                mark("left")
        after("left")
        dist.barrier()

    assert has(job(body)[0].value, "rank 1 .* left the job first", "shard 7")


@since(2, 4)
def test_a_handlers_call_is_no_part_of_the_call_that_it_interrupts():
    def body(rank):
        side, inner, works = dist.new_group(), dist.distributed_c10d._check_single_tensor, []
        signal.signal(
            signal.SIGUSR1, lambda *_: works.append(dist.all_reduce(torch.ones(3), group=side, async_op=True))
        )

        def interrupted(*args):  # upstream's own Python, before the launch
            dist.distributed_c10d._check_single_tensor = inner
            signal.raise_signal(signal.SIGUSR1)

        for step in range(6):
            if step == 2 + rank:
                dist.distributed_c10d._check_single_tensor = interrupted
            dist.all_reduce(torch.ones(8))
        return [work.wait() for work in works]

    assert quiet(body) == [[True]] * 2


def test_handlers_keep_their_flags_and_native_layers_and_sigpipe_is_never_sent(tmp_path):
    script = """if True:
        import faulthandler, signal, socket
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        faulthandler.register(signal.SIGUSR1, chain=True)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import pghardening, torch
        from pghardening.peers.io.tcp import _Connection
        signal.raise_signal(signal.SIGUSR1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with socket.create_server(("127.0.0.1", 0)) as server:
            connection = _Connection(server.getsockname(), b"")
            server.accept()[0].close()
        for _ in range(9):
            try:
                connection.send(b"!")
            except OSError:
                print("refused")
    """
    done = python("-c", script)
    assert done.returncode == 0 and has(done.stdout, "handled", "refused") and "most recent call" in done.stderr, done


@pytest.mark.parametrize("is_enabled", [True, False])
def test_stacks_are_read_with_the_collector_off_and_it_is_left_as_it_was(is_enabled, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "_current_frames", lambda: seen.append(gc.isenabled()) or {})
    try:
        gc.enable() if is_enabled else gc.disable()
        assert (background.places_of(1), seen, gc.isenabled()) == ([], [False], is_enabled)
    finally:
        gc.enable()


def test_the_collector_is_on_again_if_stacks_may_not_be_read(monkeypatch):
    monkeypatch.setattr(sys, "_current_frames", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        background.places_of(1)
    assert gc.isenabled()


def test_the_stack_of_a_running_thread_is_read_safely_amid_collections():
    """Following `f_back` with the collector on crashes Python 3.11 here."""
    code = """
import gc, sys, threading, time
from pghardening.core import background, callsite

def few(depth, *filler): return few(depth - 1, {}, {}) if depth else time.sleep(0)
def many(depth, a, b, c): return many(depth - 1, {}, {}, {}) if depth else time.sleep(0)
def read(): print({callsite.stack(background.places_of(main))[-1].split()[-1] for _ in range(300)})

main, reader = threading.get_ident(), threading.Thread(target=read)
gc.callbacks.append(lambda *_: threading.get_ident() == main or time.sleep(0.0001))
gc.set_threshold(3, 1000, 1000)
sys.setswitchinterval(0.0001)
reader.start()
while reader.is_alive(): few(30), many(20, {}, {}, {})
"""
    ran = python("-c", code)
    assert (ran.returncode, ran.stderr) == (0, "") and has(ran.stdout, "few|many")


def test_the_search_for_a_model_spares_a_thread_that_builds_tuples_and_modules():
    def body():
        def build():
            other = torch.nn.ModuleList()
            while not is_done:
                tuple(each for each in range(1000))
                other.append(torch.nn.ReLU())
                other = other if len(other) < 200 else torch.nn.ModuleList()

        is_done, builder, model = False, threading.Thread(target=build), torch.nn.Sequential(torch.nn.Linear(1, 1))
        if hasattr(torch.jit, "script"):  # torch 2.16 has none
            scripted = torch.jit.script(torch.nn.Linear(1, 1))
            assert models_that_hold(scripted) == [scripted]
        builder.start()
        found = [models_that_hold(model[0].weight) for _ in range(5)]
        has_survived, is_done = builder.is_alive(), True
        return found == [[model]] * 5, has_survived

    assert alone(body).value == (True, True)


@pytest.mark.parametrize("is_own_thread", [False, True])
def test_reading_a_stack_keeps_none_of_its_variables_alive(is_own_thread):
    def step():
        activations, reader = torch.ones(1), threading.Thread(target=background.places_of, args=[threading.get_ident()])
        reader.run() if is_own_thread else (reader.start(), reader.join())
        return weakref.ref(activations)

    def body():
        gc.set_threshold(10**6)
        return step()() is None

    assert alone(body).value
