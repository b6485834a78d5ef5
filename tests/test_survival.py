"""In each of these, the cross-rank checks say nothing false and add no hang."""

import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import (
    after,
    alone,
    free_port,
    has,
    has_printed,
    hasty_group,
    job,
    python,
    quiet,
    record,
    refused,
    seconds,
    since,
    stalls_after,
    until,
    until_published,
)
from jobs import signal as mark

import pghardening
from pghardening.core.host import process_state
from pghardening.core.limits import LIMITS
from pghardening.peers import session
from pghardening.peers.io import rendezvous
from pghardening.peers.io.rendezvous import counters
from pghardening.peers.io.store import PREFIX
from pghardening.peers.io.tcp import TcpStore
from pghardening.peers.protocol.actions import StoreDown, put, read


def train(steps=12, group=None):
    """Every call is new, so each one goes to the store."""
    totals = []
    for size in [size for step in range(steps) for size in (1, 2 + step)]:
        tensor = torch.ones(size)
        dist.all_reduce(tensor, group=group)
        totals.append(tensor[0].item())
    return set(totals)


def watchers():
    """Our threads, which `threading` does not list."""
    stacks = [
        [frame.f_code.co_name for frame, _ in traceback.walk_stack(each)] for each in sys._current_frames().values()
    ]
    return [stack for stack in stacks if "_work" in stack]


def await_watchers(count):
    """The roll call's thread outlives init_process_group by a moment."""
    until(lambda: len(watchers()) == count)
    return count


@since(2, 4)
@pytest.mark.parametrize("tcp", [False, True])
def test_ranks_without_pghardening(tcp):
    def body(rank):
        LIMITS.answer = 0.5  # after which they count as absent
        totals = train()
        until(lambda: not rank or "without pghardening" in record("rank_agreement").reason)
        return totals

    assert quiet(body, "without pghardening", world=3, bare=(0,), tcp=tcp) == [{3}] * 3


def test_ranks_with_other_toggles():
    toggles = [
        {"RANK_AGREEMENT": "off"},
        {"RANK_AGREEMENT": "strict"},
        {"HANG_REPORT": "off", "RANK_AGREEMENT": "warn"},
    ]
    assert quiet(lambda rank: train(), world=3, env=toggles.__getitem__) == [{3}] * 3


@since(2, 13)
def test_a_compiled_rank_and_a_mismatch_afterwards():
    def step(tensor):
        tensor = tensor + 1
        dist.all_reduce(tensor)
        return tensor

    def body(rank):
        compiled = step if rank else torch.compile(step, fullgraph=True, backend="aot_eager")
        assert [(compiled(torch.zeros(2)).tolist(), train(2)) for _ in range(3)] == [([2, 2], {2})] * 3
        dist.all_reduce(torch.ones(40 + rank))

    refused(body, r"\[40\]", r"\[41\]", timeout=60, deadline=120, everywhere=True)


def test_a_thread_for_each_group():
    def body(rank):
        results, groups = [], [dist.new_group() for _ in range(3)]
        threads = [threading.Thread(target=lambda group=group: results.append(train(30, group))) for group in groups]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return results, await_watchers(1)

    assert quiet(body, tcp=True) == [([{2}] * 3, 1)] * 2


@since(2, 4)
def test_two_threads_on_one_group():
    def body(rank):
        first = threading.Thread(target=dist.all_reduce, args=[torch.ones(1)])
        if rank:
            after("both are waiting")
        first.start()
        until(lambda: session.current.machine.calls.last)
        mark("both are waiting")
        totals = train(2)
        first.join()
        return totals

    assert quiet(body) == [{2}] * 2


@pytest.fixture
def server():
    """A TCPStore in a process of its own."""
    port = free_port()
    context = multiprocessing.get_context("fork")
    ready = context.Event()

    def serve():
        store = dist.TCPStore("127.0.0.1", port, 1, True)
        ready.set()
        time.sleep(120)
        return store

    process = context.Process(target=serve)
    process.start()
    assert ready.wait(30)
    yield process.pid, port
    process.kill()
    process.join()


@since(2, 4)
@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL], ids=["slow", "lost"])
def test_a_store_that_is(fate, server):
    def body(rank):
        store = dist.TCPStore("127.0.0.1", server[1], -1 if torch.__version__ < "1.13" else None, False)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=seconds(20))
        train(2)
        if rank == 0:
            os.kill(server[0], fate)
        until(lambda: process_state(server[0]) in ("", "Z", "T"))
        totals, reason = train(), record("rank_agreement").reason
        dist.destroy_process_group()
        return totals, has(reason, "unchecked: the store")

    assert quiet(body, "without pghardening", init=False, env={"PATIENCE": "1"}) == [({2}, True)] * 2


@since(2, 4)
def test_a_server_that_answers_late_has_no_broken_pipe_to_log():
    def body(rank):
        port = free_port()
        serving = f"""
import time, torch
store = torch.distributed.TCPStore("127.0.0.1", {port}, 1, True)
print(flush=True)
time.sleep(60)
"""
        with subprocess.Popen([sys.executable, "-c", serving], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as host:
            host.stdout.readline()
            store = TcpStore("run", ("127.0.0.1", port), (2, 4))
            store.request([put("key", "value")])
            store._connection.socket.settimeout(0.1)
            host.send_signal(signal.SIGSTOP)
            until(lambda: process_state(host.pid) == "T")
            with pytest.raises(StoreDown):
                store.request([read("key")] * 8)
            host.send_signal(signal.SIGCONT)
            assert store.request([read("key")], retry=True) == ["value"]
            host.kill()
            return host.stderr.read().decode()

    assert "pipe" not in quiet(body, world=1, init=False)[0]


@since(2, 4)
@pytest.mark.parametrize("release", [(1, 10), (2, 1), "shifted", "one query shifted"], ids=str)
def test_a_client_of_another_protocol_stands_down_and_harms_no_key(release):
    def body():
        store = dist.TCPStore("127.0.0.1", free_port(), 1, True)
        store.set("the job's", "value")
        client = TcpStore("run", ("127.0.0.1", store.port), (2, 4) if isinstance(release, str) else release)
        if release == "shifted":
            client._queries = {name: bytes([query[0] + 1]) for name, query in client._queries.items()}
        elif release == "one query shifted":
            client._queries["delete"] = client._queries["wait"]
        client.first_answer_seconds = 1
        for _ in range(3):
            with pytest.raises(StoreDown):
                client.request([put("key", "value")], retry=True)
        return store.get("the job's"), store.check([f"{PREFIX}run/key"]), client.down

    value, is_written, why = alone(body).value
    assert (value, is_written) == (b"value", False) and has(why, "protocol is not one|another protocol|timed out")


@since(2, 4)
def test_the_trial_of_the_protocol_leaves_no_key():
    def body():
        store = dist.TCPStore("127.0.0.1", free_port(), 1, True)
        before = store.num_keys()
        return TcpStore("run", ("127.0.0.1", store.port), (2, 4)).request([read("key")]), store.num_keys() - before

    assert alone(body).value == ([""], 0)


def test_a_correct_programs_test_fails_if_nothing_is_compared(monkeypatch):
    def refuse(*_):
        raise StoreDown("broken on purpose")

    monkeypatch.setattr(rendezvous, "open_store", refuse)
    with pytest.raises(AssertionError, match="there was no session"):
        quiet(lambda rank: train(1))


@contextmanager
def between_requests(rank):
    """A request that crosses a change of the file still writes to it, as docs/ranks.md says."""
    dist.barrier()
    with session.current.runner.store._lock:
        Path(f"quiet{rank}").touch()
        until(Path(f"quiet{1 - rank}").exists)
        yield
        Path(f"done{rank}").touch()
        until(Path("done0").exists)


def leaves_a_file():
    pghardening.disable()
    dist.barrier()
    return Path("store").exists()


def test_a_file_store_that_is_removed():
    def body(rank):
        with between_requests(rank):
            if rank == 0:
                os.remove("store")
        return train(), leaves_a_file()

    assert quiet(body, tcp=False) == [({2}, False)] * 2


@since(2, 4)
def test_another_jobs_file_in_the_same_place_is_left_alone():
    def body(rank):
        with between_requests(rank):
            if rank == 0:
                Path("theirs").write_bytes(b"")
                os.replace("theirs", "store")
        totals, size = train(), os.path.getsize("store")
        return totals, size, has(record("rank_agreement").reason, "replaced")

    assert quiet(body, tcp=False) == [({2}, 0, True)] * 2


@since(2, 4)
@pytest.mark.parametrize(("garbage", "tcp"), [("\x00junk", True), ("[1]", True), ('{"run": 1}', True), ("9", False)])
def test_garbage_under_our_keys(garbage, tcp):
    """It accuses nobody, and hides nothing."""

    def body(rank):
        now = session.current
        names = [
            f"{kind}/{name}/{at}"
            for kind in ("call", "lead")
            for name in now.machine.calls.channels
            for at in range(40)
        ]
        names += [f"{kind}/{rank}" for kind in ("status", "inbox", "wake")] + ["failure", "lead/hang"]
        dist.barrier()
        now.runner.store.request([put(name, garbage) for name in names])
        assert train() == {2}
        dist.all_reduce(torch.ones(70 + rank))

    outcomes = refused(body, "all_reduce #26", r"\[70\]", r"\[71\]", tcp=tcp)
    assert not any("pghardening[" in each.log for each in outcomes), outcomes


@since(2, 4)
def test_ranks_that_outlive_the_stores_host_report_no_stall():
    def body(rank):
        pair = dist.new_group([1, 2])
        train(2, pair) if rank else None
        until_published()
        dist.barrier()
        if rank == 0:
            return dist.destroy_process_group()
        until(lambda: session.current.runner.store.down)
        for work in [dist.all_reduce(torch.ones(1), group=pair, async_op=True) for _ in range(2)]:
            work.wait()
        with stalls_after(0.5):
            time.sleep(1.5)
        return dist.destroy_process_group()

    quiet(body, "without pghardening", world=3)


@since(2, 4)
def test_a_peer_whose_interpreter_lock_is_held_misses_no_surprise():
    def body(rank):
        for _ in range(20):
            dist.all_reduce(torch.ones(64))
        if rank:
            ctypes.PyDLL(None).sleep(2)
        dist.all_reduce(torch.ones(64 if rank else 1))

    refused(body, "all_reduce #21", everywhere=True)


@since(2, 4)
def test_peers_stay_in_sight_after_a_dropped_connection():
    def body(rank):
        train(2)
        store = session.current.runner.store
        until(lambda: store._connection.is_waiting)
        store._connection.socket.shutdown(socket.SHUT_RDWR)
        for _ in range(20):
            dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(8 + rank))

    refused(body, r"\[8\]", r"\[9\]", everywhere=True)


@since(2, 4)
def test_agents_that_have_restarted_unequally_often(server):
    def body(rank):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
        store = dist.TCPStore("127.0.0.1", server[1], -1 if torch.__version__ < "1.13" else None, False)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=seconds(20))
        dist.all_reduce(torch.ones(8 + rank))

    refused(body, r"\[8\]", r"\[9\]", init=False)


@since(2, 16)
@pytest.mark.parametrize("way", ["argument", "variable"])
def test_nothing_is_sent_in_the_clear_to_a_store_with_tls(way):
    port, key = free_port(), os.urandom(24).hex()

    def body(rank):
        connections = []
        socket.create_connection = lambda *arguments: connections.append(arguments)
        if way == "variable":
            os.environ["TORCH_TCPSTORE_TLS_PSK"] = key
            meeting = {"init_method": f"tcp://127.0.0.1:{port}"}
        else:
            meeting = {"store": dist.TCPStore("127.0.0.1", port, 2, rank == 0, tls_psk=key)}
        dist.init_process_group("gloo", rank=rank, world_size=2, **meeting)
        time.sleep(1)  # in which a roll call would begin
        return train(), connections, has(record("rank_agreement").reason, "uses TLS")

    assert quiet(body, "no session", init=False) == [({2}, [], True)] * 2


@since(2, 4)
@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
@pytest.mark.parametrize("victim", [0, 2], ids=["host", "other"])
def test_a_rank_that_is(fate, victim):
    def body(rank):
        group, hasten = hasty_group()
        train(2, group)
        until(lambda: len(session.current.machine.directory.statuses) == 2)
        mark(f"ready{rank}")
        if rank == victim:
            until(lambda: len(list(Path().glob("ready*"))) == 3)
            Path("victim").symlink_to(str(os.getpid()))
            os.kill(os.getpid(), fate)
        until(lambda: Path("victim").is_symlink() and process_state(int(os.readlink("victim"))) in ("", "Z", "T"))
        hasten()
        train(5, group)

    outcomes = job(body, world=3, unawaited=[victim], env={} if victim else {"PATIENCE": "1"})
    fact = r"rank 2 \(.+\) did not answer" if victim else r"(?s)store does not answer.*rank 0 \(.*dead or frozen"
    assert outcomes[1].ending == "refused", outcomes
    assert has(outcomes[1].value, fact), outcomes


@pytest.mark.parametrize("tcp", [False, True])
def test_destroy_and_init_again(tcp):
    ports = [free_port() for _ in range(3)]

    def body(rank):
        assert not watchers()
        for life, port in enumerate(ports):
            dist.init_process_group(
                "gloo",
                f"tcp://127.0.0.1:{port}" if tcp else f"file://{Path.cwd()}/{port}",
                seconds(20),
                2,
                rank,
            )
            dist.all_reduce(torch.ones(5 + life))
            assert (train(3), await_watchers(1)) == ({2}, 1)
            dist.destroy_process_group()
            await_watchers(0)
        if tcp and rank == 0:  # we have let go of the server
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", ports[0]))

    quiet(body, init=False)


def test_one_store_for_two_lives_and_a_late_enable(server):
    def body(rank):
        store = dist.TCPStore("127.0.0.1", server[1], -1 if torch.__version__ < "1.13" else None, False)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=seconds(20))
        for life in range(2):
            dist.all_reduce(torch.ones(3 + life))
            train(2)
            pghardening.disable()
            await_watchers(0)
            pghardening.enable()
        dist.all_reduce(torch.ones(8 + rank))

    if torch.__version__ < "2":
        pytest.skip("this release hides a given store from a late enable")
    refused(body, r"\[8\]", r"\[9\]", init=False)


SCRIPT = """
import os, sys, datetime, torch, torch.distributed as dist
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
# Gloo's own keys must not be stale. Ours sit on the same server.
dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=2)
for size in range(1, 5):
    dist.all_reduce(torch.ones(size + attempt + (rank if size == 4 and attempt == 0 else 0)))
sys.stdout.write(f"attempt {attempt} done\\n")
"""


@since(2, 6)
def test_a_torchrun_restart_and_an_exit_without_destroy(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    options = (
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    ran = python("-m", "torch.distributed.run", *options, tmp_path / "train.py", env={"PGHARDENING": "1"})
    assert ran.returncode == 0 and has_printed(ran, "attempt 1 done\n" * 2), ran
    assert "sizes differ" in ran.stderr


def test_interpreter_exit_is_silent_when_the_host_goes_first():
    code = f"""
import os, sys, time, torch, torch.distributed as dist
host, (reader, writer) = os.getpid(), os.pipe()
rank = int(not os.fork())
dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", world_size=2, rank=rank)
dist.all_reduce(torch.ones(1))
if rank == 0:
    os.read(reader, 1)
else:
    os.write(writer, b"!")
    while os.getppid() == host:
        time.sleep(0.01)
    time.sleep(0.6)  # in which the audit meets the lost store
sys.stdout.write("done")
"""
    guarded = python("-c", code, env={"PGHARDENING": "1"})
    assert guarded.returncode == 0 and has_printed(guarded, "donedone"), guarded
    assert not has(guarded.stderr, "pghardening|c10d|terminate"), guarded.stderr


def test_a_store_of_another_kind_is_left_alone():
    def body(rank):
        store = dist.HashStore()
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        with pytest.raises(StoreDown, match="HashStore"):
            counters(store, store)
        return watchers()

    assert quiet(body, world=1, init=False) == [[]]


def test_python_never_allocates_without_the_interpreter_lock():
    """Some of torch's store methods do, in old releases. The debug allocator makes that abort every time."""
    method = f"tcp://127.0.0.1:{free_port()}"
    code = f"""
import os, sys, torch, torch.distributed as dist, pghardening
child = os.fork()
dist.init_process_group("gloo", "{method}", world_size=2, rank=int(not child))
for size in (1, 1, 2):
    dist.all_reduce(torch.ones(size))
sys.stdout.write(str(sys.modules['pghardening.peers.session'].current.runner.store.requests > 3))
dist.destroy_process_group()
sys.stdout.flush()
os._exit(bool(child and os.wait()[1]))  # old releases fail this allocator's checks at exit by themselves
"""
    ran = python("-c", code, env={"PYTHONMALLOC": "debug"})
    assert ran.returncode == 0 and has_printed(ran, "TrueTrue"), ran


@since(2, 4)
def test_a_thread_that_waits_for_a_message_shifts_no_count():
    def body(rank):
        listener = threading.Thread(target=dist.recv, args=(torch.zeros(1), 0))
        if rank:
            listener.start()
            until(lambda: session.current.machine.calls.blocked)
        train(3)
        listener.join() if rank else dist.send(torch.ones(1), 1)
        dist.all_reduce(torch.ones(30 + rank))

    refused(body, r"\[30\]", r"\[31\]", everywhere=True)


@since(2, 4)
def test_a_default_socket_timeout_leaves_torchs_own_connection_blocking():
    port = free_port()

    def body(rank):
        socket.setdefaulttimeout(600)
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", seconds(20), 2, rank)
        store = dist.distributed_c10d._get_default_store()
        if rank == 0:
            dist.barrier()
            store.set("late", "value")
        else:
            dist.barrier(async_op=True)
        value = store.get("late")
        dist.barrier()
        return value

    assert quiet(body, init=False) == [b"value"] * 2


def test_a_rank_that_has_left_reads_no_status_that_the_last_one_may_delete():
    def body(rank):
        current, refusals = session.current, []
        delete_keys = current.machine.delete_keys

        def delete_and_read_in_the_background():
            yield from delete_keys()
            with pytest.raises(StoreDown) as refusal:
                current.runner.store.request([read("status/0")], retry=True)
            refusals.append(str(refusal.value))

        current.machine.delete_keys = delete_and_read_in_the_background
        store = dist.distributed_c10d._get_default_store()  # rank 0 hosts it, and keeps it until both have left
        dist.barrier()
        dist.destroy_process_group()
        mark(f"left{rank}")
        after(f"left{1 - rank}")
        del store
        return refusals

    assert quiet(body) == [["the store is closed"]] * 2
