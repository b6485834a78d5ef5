"""The file that outlives a rank, and what `pghardening report` reads from it."""

import faulthandler
import json
import os
import signal
import threading
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from operator import sub
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import after, has, job, quiet, refused, since, until
from jobs import signal as mark

import pghardening
from pghardening import cli
from pghardening.core import sigterm_mark
from pghardening.patches.ranks import last_state
from pghardening.patches.ranks._memory_history import MemoryHistory
from pghardening.patches.ranks._state_file import StateFile
from pghardening.peers.analysis import deaths
from pghardening.peers.records import last_states
from pghardening.peers.records.last_states import LastState, MemorySample, Stored
from pghardening.peers.records.snapshot import Observation, OpenCall, Snapshot
from pghardening.peers.records.status import Process, Progress, Status
from pghardening.peers.records.trails import Counts

SAMPLES = Path(__file__).parent / "last_states"
MIB = 1 << 20


def stored_step(folder, rank):
    try:
        (file,) = folder.glob(f"*-rank{rank}.state")
        return last_states.unpack(file.read_bytes()).state.snapshot.status.counts.steps
    except ValueError:
        return None


def train(folder):
    """Returns once the file has the last step."""
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    for _ in range(3):
        weight.backward()
        dist.all_reduce(weight.grad)
        optimizer.step()
    until(lambda: stored_step(folder, dist.get_rank()) == 3)


def story(folder, capsys, *options):
    assert cli.main(["report", str(folder), *options]) == 0
    return capsys.readouterr().out


@since(2, 4)
def test_a_killed_rank_is_told_from_those_that_sigterm_has_stopped(tmp_path, capsys):
    def body(rank):
        os.environ["SLURM_JOB_ID"] = "4711"
        train(tmp_path)
        mark(f"trained{rank}")
        for each in range(3):
            after(f"trained{each}")
        os.kill(os.getpid(), signal.SIGKILL if rank == 1 else signal.SIGTERM)

    outcomes = job(body, world=3, env={"REPORT_DIR": str(tmp_path)})
    assert [each.value for each in outcomes] == ["SIGTERM", "SIGKILL", "SIGTERM"]
    assert {each.stat().st_size for each in tmp_path.iterdir()} <= set(range(32 << 10, 48 << 10))
    told = story(tmp_path, capsys)
    assert has(told, "in job 4711", r"rank 1 \(.+\) fell silent first, without a word, after step 3", "all_reduce #3")
    assert has(told, "Stopped by SIGTERM: ranks 0, 2", "Suspects: rank 1", " in train")


@since(2, 4)
@pytest.mark.parametrize("end", [lambda: dist.destroy_process_group(), lambda: os._exit(0)])
def test_a_running_job_is_called_so_and_a_good_end_leaves_no_file(end, tmp_path):
    def body(rank):
        train(tmp_path)
        dist.barrier()
        with open(tmp_path.parent / f"story{rank}", "w") as file, redirect_stdout(file):
            cli.main(["report", str(tmp_path), "--json"])
        dist.barrier()
        mark(f"through{rank}")
        after(f"through{1 - rank}")
        end()

    outcomes = job(body, env={"REPORT_DIR": str(tmp_path)})
    assert all(each.value in (None, "exit status 0") and "pghardening" not in each.log for each in outcomes), outcomes
    (run,) = json.loads((tmp_path.parent / "story0").read_text())["runs"]
    assert (run["is_running"], run["first_cause"], list(tmp_path.iterdir())) == (True, None, [])


@since(2, 4)
@pytest.mark.parametrize("is_installed_first", [True, False])
def test_the_jobs_own_sigterm_handler_runs_as_ever(is_installed_first, tmp_path):
    def body(rank):
        handled = []
        install = partial(signal.signal, signal.SIGTERM, lambda *_: handled.append(rank))
        before = install() if is_installed_first else None
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", world_size=2, rank=rank)
        before = before if is_installed_first else install()
        train(tmp_path)
        signal.raise_signal(signal.SIGTERM)
        pghardening.disable()
        signal.raise_signal(signal.SIGTERM)
        return before, handled

    assert quiet(body, init=False, env={"REPORT_DIR": str(tmp_path)}) == [(signal.SIG_DFL, [r, r]) for r in (0, 1)]


@since(2, 4)
def test_a_forked_child_leaves_no_mark_and_the_jobs_own_faulthandler_comes_first(tmp_path):
    def body(rank):
        train(tmp_path)
        child = os.fork()
        if not child:
            os._exit(1) if sigterm_mark.is_installed() else signal.raise_signal(signal.SIGTERM)
        status = os.waitpid(child, 0)[1]
        with open(f"dump{rank}", "w") as dump:
            faulthandler.register(signal.SIGTERM, dump)
            signal.raise_signal(signal.SIGTERM)
        (file,) = tmp_path.glob(f"*-rank{rank}.state")
        return status, last_states.unpack(file.read_bytes()).has_had_sigterm, "in body" in Path(dump.name).read_text()

    assert quiet(body, env={"REPORT_DIR": str(tmp_path)}) == [(signal.SIGTERM, False, True)] * 2


@since(2, 4)
def test_a_dead_disk_holds_up_neither_the_job_nor_its_answers(tmp_path):
    def body(rank):
        os.pwrite = lambda *_: threading.Event().wait()
        until(lambda: last_state.state.writer.is_disk_slow)
        dist.all_reduce(torch.ones(1 + rank))

    refused(body, "their sizes differ", env={"REPORT_DIR": str(tmp_path), "PATIENCE": "2"})


@since(2, 4)
@pytest.mark.parametrize(("status", "files"), [(0, 0), (1, 2)])
def test_the_file_of_a_rank_that_left_in_a_handler_stays_unless_it_ends_well(status, files, tmp_path):
    def body(rank):
        train(tmp_path)
        dist.barrier()
        try:
            raise ValueError
        except ValueError:
            dist.destroy_process_group()
        os._exit(status=status)

    job(body, env={"REPORT_DIR": str(tmp_path)})
    assert len(list(tmp_path.glob("*.state"))) == files


def test_the_folders_parent_is_left_for_the_job_to_make_until_its_first_step(tmp_path):
    file, starting, training = StateFile(str(tmp_path / "out/reports")), state_of(0, 2.0), state_of(0, 3.0)
    file.write(starting)
    assert not list(tmp_path.iterdir())
    training.snapshot.status.counts = Counts(1)
    file.write(training)
    file.close()
    assert stored_step(tmp_path / "out/reports", 0) == 1


def state_of(rank, time=100.0, world=3, **more):
    status = Status(Process(f"node{rank}", rank, world), channels={"world": Progress(5)})
    snapshot = Snapshot(status, observed=Observation(["train.py:7 in step"], "train.py:7 in step"))
    return LastState(
        "run", rank, "train.py", None, 1.0, time, 0.5, "1", snapshot, **{"would_mark_sigterm": True, **more}
    )


def verdict(states, stopped=(), alive=None, now=1000):
    files = [Stored(each, each.rank in stopped, False) for each in states]
    return deaths.explain(deaths.Run(files, alive or {}, now))


TOGETHER = [state_of(rank) for rank in range(3)]
TIMED_OUT = {"ending": "Ended", "is_consequence": True}
LOST = {**TIMED_OUT, "has_lost_a_peer": True}
HANDLING = [state_of(rank, would_mark_sigterm=False) for rank in range(3)]


@pytest.mark.parametrize(
    ("states", "facts", "words", "suspects"),
    [
        (TOGETHER, {"stopped": [0, 2]}, "fell silent first", [1]),
        (TOGETHER, {}, "can't tell which went first", []),
        (TOGETHER, {"stopped": [0, 1, 2]}, "stopped by SIGTERM", []),
        (HANDLING, {"stopped": [1, 2]}, "can't tell", []),
        ([state_of(0, 130), state_of(1), state_of(2, 130)], {}, "fell silent first", [1]),
        ([state_of(0, 130), state_of(1), state_of(2)], {"stopped": [1, 2]}, "can't tell", []),
        (TOGETHER, {"alive": {0: True, 1: True, 2: False}}, "Still running: ranks 0, 1", [2]),
        (TOGETHER, {"now": 101}, "may still be running", []),
        ([state_of(0, ending="Ended with KeyError"), *TOGETHER[1:]], {}, "has not ended well", []),
        ([state_of(0, 130), HANDLING[1], state_of(2, 130)], {}, "(?s)rank 1 .* first.*signal may have ended it", []),
        (TOGETHER[1:2], {}, "rank 1 fell silent, without", []),
        ([state_of(0, **LOST), TOGETHER[1]], {}, "Without a file.*rank 2", [1]),
        ([state_of(0, **LOST), state_of(1, 130)], {}, "can't tell which went first", []),
        ([state_of(0, **TIMED_OUT), state_of(1, 130)], {}, "has not ended well", []),
        ([state_of(0, **TIMED_OUT), *TOGETHER[1:]], {"stopped": [2]}, "has not ended well", []),
        ([state_of(0, **TIMED_OUT), TOGETHER[1], state_of(2, **LOST)], {}, "has not ended well", []),
        ([state_of(0, 130, **TIMED_OUT), TOGETHER[1]], {}, "fell silent first", [1]),
    ],
)
def test_only_evidence_names_who_went_first(states, facts, words, suspects):
    found = verdict(states, **facts)
    assert has(found.problem, words) and found.suspects == suspects, found


def test_a_job_that_has_not_ended_well_names_the_log_to_read():
    found = verdict([state_of(0, 99, **LOST), state_of(1, ending="Ended with KeyError")])
    assert has(found.fix, "rank 1's log")


@since(2, 4)
def test_a_peer_that_loses_its_connection_shows_that_the_killed_rank_went_first(tmp_path, capsys):
    def body(rank):
        train(tmp_path)
        after("trained") if rank else mark("trained")
        os.kill(os.getpid(), signal.SIGKILL) if rank else None
        try:
            dist.barrier()
        finally:
            dist.destroy_process_group()

    job(body, env={"REPORT_DIR": str(tmp_path)})
    assert has(story(tmp_path, capsys), r"rank 1 \(.+\) fell silent first", "Ended at a call that failed: rank 0")


def test_a_hang_before_the_stop_is_analysed():
    call = OpenCall("world", 5, [[0, 3, 1]], "barrier #6", "", "train.py:9", 40, True, True, True)
    waiting = [state_of(rank) for rank in range(2)]
    for each in waiting:
        each.snapshot.calls, each.snapshot.status.channels = [call], {"world": Progress(6)}
    assert has(verdict([*waiting, state_of(2)], [0, 1, 2]).problem, "waited 40 s: rank 2 has not made the call")


def test_a_rank_that_ends_in_a_long_wait_is_no_suspect_since_a_watchdog_may_have_ended_it():
    call = OpenCall("world", 5, [[0, 3, 1]], "barrier #6", "", "train.py:9", 600, True, True, True)
    states = [state_of(rank) for rank in range(3)]
    for each in states[:2]:
        each.snapshot.calls, each.snapshot.status.channels = [call], {"world": Progress(6)}
    found = verdict(states, [1, 2])
    assert has(found.problem, "rank 0 .* fell silent first", "rank 2 has not made the call") and not found.suspects


def test_growth_is_named_only_after_the_start():
    def with_memory(rank, leak):
        samples = [MemorySample(at, at, 1000 * MIB, leak * at * MIB) for at in range(1, 100)]
        return state_of(rank, memory=[MemorySample(0, 0, 100 * MIB, 0), *samples])

    assert "grew" not in verdict([with_memory(rank, 0) for rank in range(3)]).problem
    problem = verdict([with_memory(rank, 20 * (rank == 1)) for rank in range(3)]).problem
    assert has(
        problem, "memory of rank 1 grew from 2.0 GiB to 2.9 GiB in its last 49 s, and its workers'", "had 1000 MiB"
    )


def test_the_memory_history_is_bounded_and_spans_the_run():
    history = MemoryHistory()
    steps = [each.step for each in [history.sample(step) for step in range(1000)][-1]]
    assert len(steps) <= 32 and (steps[0], steps[-1]) == (0, 999) and max(map(sub, steps[1:], steps)) <= 64


def test_a_torn_write_is_noticed_and_leaves_the_state_before():
    older, newer = last_states.pack(state_of(0, 1.0)), last_states.pack(state_of(0, 2.0))
    assert last_states.unpack(older + newer) == Stored(state_of(0, 2.0), False, False)
    assert last_states.unpack(older + newer[:60] + older[60:]) == Stored(state_of(0, 1.0), False, True)
    with pytest.raises(ValueError, match="half written"):
        last_states.unpack(older[:100])
    with pytest.raises(ValueError, match="version 2"):
        last_states.unpack(older.replace(b"state 1", b"state 2"))


def test_a_state_with_very_many_groups_still_fits():
    state = state_of(0)
    status = replace(state.snapshot.status, channels={f"group{at}": Progress(at) for at in range(2000)})
    slot = last_states.pack(replace(state, snapshot=replace(state.snapshot, status=status)))
    assert len(slot) == last_states.SLOT_BYTES and last_states.unpack(slot).state.snapshot.observed.stack


def test_stored_states_of_every_version_open(capsys):
    for folder in SAMPLES.iterdir():
        assert has(
            story(folder, capsys), "A run of train.py in job 4711", "rank 1 .* fell silent first", "all_reduce #"
        )
