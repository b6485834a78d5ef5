"""What the operator reads when a job dies or hangs. Ranks are fresh interpreters here, and nothing catches for them."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import (
    HINTS,
    after,
    free_port,
    has,
    is_logged,
    job,
    python,
    quiet,
    refused,
    said,
    seconds,
    signal,
    since,
    until,
    values,
)

import pghardening
from pghardening import cli
from pghardening.core import background, memory, text
from pghardening.patches.ranks import roll_call
from pghardening.peers.analysis import absentees
from pghardening.peers.analysis.places import Place, fold
from pghardening.peers.events import ENDING
from pghardening.peers.records.status import Process

SAMPLES = Path(__file__).parent / "reports"
HOST = socket.gethostname()
SCRIPT = """
import datetime, os, signal, sys, time, torch, torch.distributed as dist
published = lambda: sys.modules["pghardening.peers.session"].current.machine.publisher.published
def decode_sample():
    raise ValueError("corrupt sample 4711\\n[rank9]: forged\\x1b[0m")

accident, culprit = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
sys.excepthook = lambda *error, hook=sys.excepthook: (print("the job's own hook", file=sys.stderr), hook(*error))
for step in range(4):
    if (dist.get_rank(), step) == (culprit, 2):
        while accident != "raise" and "all_reduce #2" not in published(): time.sleep(0.01)
        decode_sample() if accident == "raise" else os.kill(os.getpid(), getattr(signal, accident))
    dist.all_reduce(torch.ones(1))
"""


def environment(folder):
    (folder / "train.py").write_text(SCRIPT)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return {**os.environ, **meeting, "PGHARDENING": "1", "PGHARDENING_REPORT_DIR": str(folder / "reports")}


def one_by_one(folder, *arguments):
    env = environment(folder)
    command = [sys.executable, folder / "train.py", *arguments]
    ranks = [
        subprocess.Popen(command, env={**env, "RANK": str(rank), "WORLD_SIZE": "3"}, stderr=subprocess.PIPE, text=True)
        for rank in range(3)
    ]
    try:
        return [(each.communicate(timeout=120)[1], each.returncode) for each in ranks]
    finally:
        for each in ranks:
            each.kill()


def torchrun(folder, *arguments):
    env = environment(folder)
    flags = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={env['MASTER_PORT']}"
    return python("-m", "torch.distributed.run", *flags, folder / "train.py", *arguments, env=env).stderr


def findings(folder):
    return [json.loads(path.read_text()) for path in (folder / "reports").glob("*.json")]


def story(folder, capsys):
    assert cli.main(["report", str(folder)]) == 0
    return capsys.readouterr()


def test_the_first_failure_reaches_every_peer_though_it_hosted_the_store(tmp_path, capsys):
    ranks = one_by_one(tmp_path, "raise", "0")
    assert [code for _, code in ranks] == [1] * 3
    for log, _ in ranks[1:]:
        assert has(log, rf"rank 0 \({HOST}\) failed first: ValueError: corrupt sample", r"train\.py:5 in decode_sample")
        assert has(log, "As a consequence", "the job's own hook")
        assert not has(log, r"(?m)^\[rank9\]|\x1b"), log
    assert [(each["kind"], each["suspects"]) for each in findings(tmp_path)] == [
        ("failure", [{"rank": 0, "host": HOST, "gpu": None}])
    ]
    assert has(story(tmp_path / "reports", capsys).out, "First cause: failure", f"Suspects: rank 0 on {HOST}")


@since(2, 4)
def test_a_rank_that_crashes_shows_its_stack_and_its_peers_name_it(tmp_path):
    ranks = one_by_one(tmp_path, "SIGSEGV", "1")
    assert has(ranks[1][0], r'train\.py", line 13')
    assert has(
        ranks[0][0], "rank 1 has died", rf"rank 1 \({HOST}\)", r"reach all_reduce #2 .* at train\.py:14", "memory"
    )
    assert [each["kind"] for each in findings(tmp_path)] == ["death"]


@since(2, 4)
def test_torchruns_summary_has_the_traceback(tmp_path):
    root_cause = torchrun(tmp_path, "raise", "1").rpartition("Root Cause")[2]
    assert has(root_cause, r"rank +: 1", "in decode_sample", "corrupt sample 4711")


@since(2, 4)
def test_torchrun_explains_a_kill(tmp_path, capsys):
    log = torchrun(tmp_path, "SIGKILL", "1").rpartition("ChildFailedError")[2]
    assert has(
        log,
        rf"rank 1 \({HOST}, pid \d+\) was killed by SIGKILL",
        r"all_reduce #2 .* train\.py:14",
        "no kill for memory",
    )
    assert has(story(tmp_path / "reports", capsys).out, "First cause: kill")


def test_a_failure_that_the_job_survives_is_none(tmp_path):
    def body(rank):
        try:
            raise ValueError("caught")
        except ValueError:
            dist.barrier()
            dist.destroy_process_group()
        ENDING.emit(None, True)  # as at an exit, which the test's parent does not wait for

    quiet(body, env={"REPORT_DIR": str(tmp_path / "reports")})
    assert not list(tmp_path.rglob("*.*"))


@since(2, 4)
def test_a_rank_that_left_in_a_handler_is_not_blamed_for_anothers_failure():
    code = f"""
import multiprocessing, sys, time, pghardening, torch, torch.distributed as dist

def main(rank):
    dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", world_size=3, rank=rank)
    pair = dist.new_group([0, 1])
    try:
        next(iter([0, 1][rank:]))
    except StopIteration:
        return dist.destroy_process_group(), has_left.set()
    has_left.wait()
    dist.all_reduce(torch.tensor(1 / (1 - rank)), group=pair)

has_left = multiprocessing.Event()
ranks = [multiprocessing.get_context("fork").Process(target=main, args=[rank]) for rank in range(3)]
[each.start() for each in ranks], [each.join() for each in ranks]
"""
    log = python("-c", code).stderr
    assert has(log, r"rank 1 \(.+\) failed first: ZeroDivisionError"), log
    assert not has(log, "rank 2 |internal fault"), log


def read_shard(batch):
    signal("reading")
    until(lambda: is_logged("loader worker"))


@since(2, 4)
def test_a_stuck_loader_worker_is_shown():
    def body(rank):
        if rank:
            list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=read_shard))
        else:
            after("reading")
        dist.barrier()

    outcomes = job(body, env={"STALL_SECONDS": "2.5"})
    assert values(outcomes)
    assert has(said(outcomes), "waits for a DataLoader", r"(?s)loader worker 0, at:.* in read_shard")


@since(2, 4)
@pytest.mark.parametrize(
    ("places", "facts"),
    [
        ([(0, 3), (1, 3)], ["rank 2 did not come"]),
        ([(0, 3), (1, 3), (1, 3)], [rf"rank 1 is taken twice: by {HOST} \(pid \d+\) and by"]),
        ([(0, 4), (1, 3), (2, 3)], ["world size 3: ranks 1, 2", "world size 4: rank 0"]),
    ],
)
def test_the_roll_call(places, facts):
    port = free_port()

    def body(process):
        rank, world = places[process]
        threading.Thread(target=lambda: (until(lambda: is_logged(facts[-1])), os._exit(0)), daemon=True).start()
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", seconds(60), world, rank)
        after("never")

    outcomes = job(body, world=len(places), init=False, env={"STALL_SECONDS": "4"}, grace=0)
    assert has(said(outcomes), "has waited", *facts), outcomes


@since(1, 11)
def test_the_stores_host_is_not_named_while_it_waits_for_an_absent_rank():
    port = free_port()

    def body(rank):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", seconds(8), 3, rank)

    assert has(job(body, init=False)[1].value, "on rank 1: rank 2 did not come")


def test_a_host_that_calls_the_roll_late_allows_that_ranks_have_come_and_gone():
    found = absentees.find({absentees.Seat(0, 0): Process("node0", 7, 3)}, is_host_silent=True).finding
    assert has(found.problem, "ranks 1, 2 did not come, or gave up before")


@since(2, 4)
def test_a_slow_start_says_nothing_and_leaves_no_thread():
    port = free_port()

    def body(rank):
        if rank:
            after("rank 0 is calling the roll")
        else:
            calling = lambda: roll_call.state.caller and roll_call.state.caller.has_a_cause  # noqa: E731
            threading.Thread(target=lambda: (until(calling), signal("rank 0 is calling the roll"))).start()
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", seconds(20), 2, rank)
        until(lambda: len(sys._current_frames()) == 2 + len(background._reserves))  # the job's and the session's
        dist.barrier()

    quiet(body, init=False)


@since(2, 4)
def test_inspect_shows_a_live_job_and_leaves_it_alone():
    port = free_port()

    def load_the_data():
        signal("ready2")
        after("inspected")

    def body(rank):
        if rank == 4:
            for each in range(4):
                after(f"ready{each}")
            seen = [
                python(
                    "-m", "pghardening", "inspect", *more, env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
                )
                for more in ([], [f"127.0.0.1:{port}", "--json"])
            ]
            signal("inspected")
            return [each.stdout for each in seen]
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", seconds(40), 4, rank)
        if rank == 2:
            load_the_data()
        total = torch.ones(1)
        work = dist.all_reduce(total, async_op=True)
        threading.Timer(1, signal, [f"ready{rank}"]).start()  # a wait that has only just begun is not shown
        work.wait()
        return total.item()

    *totals, (words, as_json) = quiet(body, world=5, init=False)
    assert totals == [4] * 4
    assert has(
        words,
        rf"(?s)\Arank 2 \({HOST}\): outside any call; last moved \d+ s ago.*in load_the_data",
        r"(?m)^ranks 0, 1, 3 .*: waiting in all_reduce #1",
    )
    assert [each["state"] for each in json.loads(as_json)["ranks"]] == [
        "waiting",
        "waiting",
        "outside any call",
        "waiting",
    ]


@since(2, 4)
def test_inspect_watches_the_step_times_until_the_job_ends():
    port = free_port()

    def body(rank):
        if rank == 2:
            after("training")
            command = sys.executable, "-m", "pghardening", "inspect", f"127.0.0.1:{port}", "--watch", "--json"
            with subprocess.Popen(command, stdout=subprocess.PIPE) as watching:
                seen = [json.loads(watching.stdout.readline()) for _ in range(2)]
                signal("seen")
                return [each["ranks"][1]["metrics"]["step"] for each in seen], watching.wait(20)
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", seconds(40), 2, rank)
        model, is_seen = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), torch.zeros(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        while not is_seen:
            model(torch.ones(1) + rank).backward()
            optimizer.step()
            threading.Event().wait(0.02)
            signal("training") if pghardening.metrics() else None
            dist.all_reduce(is_seen.fill_(Path("seen").exists()))
        dist.destroy_process_group()

    (earlier, later), status = quiet(body, world=3, init=False)[2]
    assert 0 < earlier < later and status == 0


def test_inspect_folds_thousands_of_ranks():
    place = {"state": "waiting", "call": "barrier #3", "stack": [], "notes": [], "idle_seconds": 9, "last_call": "x"}
    places = [Place(rank, f"node{rank // 8}", **place) for rank in range(8192)]
    places[77] = Place(77, "node9", state="no answer")
    odd, rest = fold(places)
    assert odd.startswith("rank 77 (node9): no answer")
    assert len(rest) < 150


@contextmanager
def address_of(what):
    port = free_port()
    if what == "a store without a job":
        store = dist.TCPStore("127.0.0.1", port, 1, True)
        yield f"127.0.0.1:{port}"
        del store
    elif what == "a silent server":
        with socket.create_server(("127.0.0.1", port)):
            yield f"127.0.0.1:{port}"
    else:
        yield {"nothing": f"127.0.0.1:{port}"}.get(what, what)


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("nothing", "does not answer"),
        ("a silent server", "does not answer"),
        ("a store without a job", "no rank 0 has told it of a job"),
        ("node1", "is not HOST:PORT"),
        ("127.0.0.1:99999", "is not HOST:PORT"),
    ],
)
def test_inspect_of_a_wrong_address(what, words):
    with address_of(what) as address:
        ran = python("-m", "pghardening", "inspect", address, env={"PGHARDENING_PATIENCE": "1"})
    assert (bool(ran.returncode), words in ran.stderr, "Traceback" in ran.stderr) == (True, True, False), ran.stderr


@since(2, 4)
def test_ranks_that_find_the_same_leave_one_file(tmp_path):
    def body(rank):
        dist.all_gather_object([None] * 5, rank)
        dist.all_reduce(torch.ones(1 + (rank == 3)))

    refused(body, "disagree", world=4, env={**HINTS, "REPORT_DIR": str(tmp_path / "reports")})
    assert sorted(each["kind"] for each in findings(tmp_path)) == ["mismatch", "warning"]


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path):
    def body(rank):
        dist.all_gather_object([None] * 3, rank)
        dist.all_gather_object([None] * 4, rank)

    (tmp_path / "file").touch()
    outcomes = job(body, env={**HINTS, "REPORT_DIR": str(tmp_path / "file" / "reports")})
    assert values(outcomes)
    assert outcomes[0].log.count("no report is written") == 1


def test_stored_reports_of_every_version_open_and_other_files_are_skipped(tmp_path, capsys):
    for sample in SAMPLES.glob("*/*.json"):
        (tmp_path / sample.name).write_bytes(sample.read_bytes())
    for name, content in {"half.json": '{"version": 1, "ki', "notes.txt": "[]", "new.json": '{"version": 99}'}.items():
        (tmp_path / name).write_text(content)
    out, err = story(tmp_path, capsys)
    assert has(
        out, r"(?s)Finding: nan.*== A run, seen.*First cause: kill.*== A run.*First cause: failure.*corrupt sample"
    )
    assert has(err, "half.json: not JSON", "notes.txt: not a finding", "new.json: of version 99")
    assert len(err.splitlines()) == 3


def test_text_from_another_rank_is_one_bounded_line():
    assert text.printable("a\r\nb\x1b[2J\u2028c\x00") == r"a b\x1b[2J c\x00"
    assert len(text.cause(ValueError("x" * 10**6))) == 400


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/slurm/job/task", "slurm/job/memory.events"),
        ("0::/", "memory.events"),
        ("4:memory:/pod\n0::/", "memory/pod/memory.oom_control"),
        ("4:cpu,memory:/docker/hidden", "memory/memory.oom_control"),
    ],
)
def test_kills_for_memory_are_those_of_the_own_control_group(groups, file, tmp_path):
    assert memory.oom_kills(tmp_path) is None
    for path, content in {"proc/self/cgroup": groups, f"sys/fs/cgroup/{file}": "oom 9\noom_kill 3"}.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(content + "\n")
    assert memory.oom_kills(tmp_path) == 3
