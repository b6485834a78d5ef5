"""Whom a message blames, how often it is said, and how it reaches a log."""

import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import (
    after_absent,
    error_of,
    free_port,
    has,
    job,
    let_launch_first,
    load_the_data,
    python,
    quiet,
    refused,
    said,
    seconds,
    since,
    stalls_after,
    until,
    values,
)
from jobs import signal as signal_file
from test_failures import SAMPLES, environment, findings, story
from torch.nn.parallel import DistributedDataParallel as DDP

import pghardening
from pghardening import cli
from pghardening.core import reports, text
from pghardening.core.finding import Finding
from pghardening.peers import expected, session, wait_errors
from pghardening.peers.io.store import PREFIX
from pghardening.peers.records.snapshot import ABORTED, TIMED_OUT

pytestmark = since(2, 4)
EXAMPLES = Path(__file__).parents[1] / "examples"


def forked(folder, code, world=2):
    """Runs the code on ranks that share their standard error, and that nothing catches for."""
    script = f"""
import os, sys, time, pghardening, torch, torch.distributed as dist
rank = next((each for each in range(1, {world}) if not os.fork()), 0)
dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", world_size={world}, rank=rank)
{code}
"""
    return python("-c", script, env={"PGHARDENING_REPORT_DIR": str(folder / "reports")}).stderr


# Blame


def test_the_rank_with_another_model_is_the_suspect_though_the_others_raise(tmp_path):
    log = forked(tmp_path, "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8 if rank else 4))", 3)
    assert has(log, "rank 0 built another model", "`weight`")
    assert {suspect["rank"] for each in findings(tmp_path) for suspect in each["suspects"]} == {0}


def test_a_bug_on_every_rank_has_no_suspect_and_keeps_its_cause(tmp_path):
    code = "dist.barrier()\ntry: {}['batch_size']\nexcept KeyError as error: raise ValueError('bad config') from error"
    log = forked(tmp_path, code)
    (finding,) = findings(tmp_path)
    assert "pghardening[" not in log and not finding["suspects"]
    assert has(finding["text"], "bad config", "caused by KeyError: 'batch_size'", "no one rank is to blame")


def test_one_of_our_errors_on_every_rank_has_no_suspect_and_is_reported_once(tmp_path):
    code = """
model = torch.nn.Linear(2, 2)
model.spare = torch.nn.Parameter(torch.ones(1))
model = torch.nn.parallel.DistributedDataParallel(model)
for _ in range(2): model(torch.ones(2)).sum().backward()
"""
    forked(tmp_path, code)
    assert not any(each["suspects"] for each in findings(tmp_path))
    told = python("-m", "pghardening", "report", tmp_path / "reports").stdout
    assert told.count("`spare` got no gradient") == 1 and "no one rank is to blame" in told


@pytest.mark.parametrize(
    ("words", "is_the_devices"), [("HIP error: launch failure", True), ("membership error", False)]
)
def test_only_the_devices_errors_blame_the_gpu(words, is_the_devices, tmp_path):
    code = f"""
pghardening.peers.session.current.machine.device.describe("cuda:1", False)  # a stand-in, since this is Gloo
dist.barrier()
if rank: raise RuntimeError({words!r})
dist.barrier()
"""
    log = forked(tmp_path, code)
    assert has(log, f"rank 1 .* failed first.*{words}") and has(log, "on its device cuda:1") == is_the_devices


@pytest.mark.parametrize(
    ("words", "failure"),
    [("NCCL timeout in: NCCLUtils.cpp:213", TIMED_OUT), ("NCCL operation failed", ABORTED), ("CUDA out of memory", "")],
)
def test_nccls_errors_tell_how_a_wait_has_failed(words, failure):
    assert wait_errors.failure_of(RuntimeError(words)) == failure


def test_a_long_error_keeps_its_end():
    assert re.fullmatch(r"ValueError: a+ \.\.\. a+ indices: 4 5", text.cause(ValueError("a" * 5000 + " indices: 4 5")))


def test_a_skipped_backward_pass_is_not_told_to_pad():
    def body(rank):
        model = DDP(torch.nn.Linear(2, 1))
        for step in range(4):
            loss = model(torch.ones(1, 2)).sum()
            if (rank, step) != (1, 2):
                loss.backward()
            dist.all_reduce(loss.detach())

    assert not has(refused(body, "backward pass that only some ranks skip"), "padding")


# DDP's own errors


class Spare(torch.nn.Linear):
    def __init__(self, is_used, checkpoints=0):
        super().__init__(2, 2)
        self.pooler, self.is_used, self.checkpoints = torch.nn.Linear(2, 2), is_used, checkpoints

    def forward(self, batch):
        hidden = super().forward(batch)
        for _ in range(self.checkpoints):
            hidden = torch.utils.checkpoint.checkpoint(self.pooler, hidden, use_reentrant=True)
        return self.pooler(hidden) if self.is_used else hidden


def train(model):
    for _ in range(3):
        model(torch.ones(1, 2)).sum().backward()


def with_an_ignored_parameter(rank):
    inner = Spare(False)
    DDP._set_params_and_buffers_to_ignore_for_model(inner, ["weight"])  # which the reducer spells with a dot
    train(DDP(inner))


def frozen_later(rank):
    model = DDP(Spare(True))
    model.module.bias.requires_grad_(False)
    train(model)


def static_and_accumulating(rank):
    model = DDP(Spare(True), static_graph=True)
    with model.no_sync():
        train(model)


@pytest.mark.parametrize(
    ("body", "facts"),
    [
        (lambda rank: train(DDP(Spare(False))), ["`pooler.weight`, `pooler.bias` got no gradient", "on any rank"]),
        (lambda rank: train(DDP(Spare(rank == 0))), ["`pooler.weight`", "on rank 1,", "find_unused_parameters=True"]),
        (with_an_ignored_parameter, ["`pooler.weight`, `pooler.bias` got no", "Parameter indices which did not"]),
        (frozen_later, ["`bias` got no gradient", "freeze parameters before"]),
        (lambda rank: train(DDP(Spare(False, 2))), ["told twice", "`pooler", "use_reentrant=False"]),
        (static_and_accumulating, ["static_graph=True ran under no_sync"]),
    ],
)
def test_ddps_errors_name_the_parameter_and_one_fix(body, facts):
    assert not has(job(body, env={"DDP_ERRORS": "off"}, unawaited=[0]), facts[0])
    refused(body, "ddp_errors", *facts)


def test_ddp_with_the_fix_is_left_alone():
    quiet(lambda rank: train(DDP(Spare(rank == 0), find_unused_parameters=True)))


# Start-up


def test_a_held_port_and_a_missing_interface_are_named():
    def body(rank):
        with socket.create_server(("127.0.0.1", 0)) as holder:
            address = f"tcp://127.0.0.1:{holder.getsockname()[1]}"
            held = error_of(dist.init_process_group, "gloo", address, seconds(5), 1, 0)
        os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"
        missing = error_of(dist.init_process_group, "gloo", f"tcp://127.0.0.1:{free_port()}", seconds(5), 1, 0)
        return has(held, f"held by process {os.getpid()} "), has(missing, "GLOO_SOCKET_IFNAME='nosuch0'", r"\blo\b")

    assert values(job(body, world=1, init=False)) == [(True, True)]


@pytest.mark.parametrize(("variable", "count"), [("NCCL_ALGO", 1), ("NCCL_IB_HCA", 0)])
def test_only_nccl_settings_that_must_be_equal_are_compared(variable, count):
    port = free_port()

    def body(rank):
        os.environ.update({variable: "Tree"} if rank == 2 else {}, NCCL_PROTO=" Simple,LL" if rank else "ll,SIMPLE")
        os.environ["NCCL_BUFFSIZE"] = ["", "4194304", "0x400000"][rank]
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", seconds(20), 3, rank)
        dist.barrier()
        dist.destroy_process_group()

    assert [has(each, "NCCL_ALGO differs", "rank 2  tree") for each in said(job(body, 3, init=False))] == [True] * count


def test_torchrun_says_that_nothing_listens_at_a_wrong_port():
    meeting = "--nnodes=2", "--node-rank=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    command = sys.executable, "-m", "torch.distributed.run", *meeting, "--no-python", "true"
    env = {**os.environ, "PGHARDENING": "1", "PGHARDENING_STALL_SECONDS": "1"}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as launcher:
        line = next(each for each in launcher.stderr if "pghardening[" in each)
        launcher.kill()
    assert has(line, r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", "has waited 1 s", "nothing can be reached there")


def test_a_job_that_is_stopped_leaves_its_ranks_places_and_ends_as_it_would(tmp_path, capsys):
    env = environment(tmp_path)
    (tmp_path / "train.py").write_text(
        "import os, signal, sys, time, torch.distributed as dist\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit('saved'))\n"
        "dist.init_process_group('gloo'); dist.barrier()\n"
        "os.write(1, b'ready\\n'); time.sleep(60)\n"
    )
    meeting = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={env['MASTER_PORT']}"
    command = sys.executable, "-m", "torch.distributed.run", *meeting, tmp_path / "train.py"
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        for _ in range(2):
            next(line for line in launcher.stdout if "ready" in line)
        launcher.send_signal(signal.SIGTERM)
        log = launcher.communicate(timeout=60)[1]
    assert (launcher.returncode, log.count("saved")) == (1, 2), log
    assert has(story(tmp_path / "reports", capsys).out, "First cause: stop", "ranks 0, 1", r"train\.py:4")


# Waits that are meant


@pytest.mark.parametrize("marks", [0, 1])
def test_a_wait_can_be_marked_as_expected_on_either_side(marks):
    def body(rank):
        with pghardening.expected_wait() if rank == marks else nullcontext():
            if rank:
                after_absent(0)
                with stalls_after(1):
                    return dist.barrier()
            signal_file("absent0")
            until(lambda: getattr(session.current.machine.hangs.latest, "is_expected", False))
            return dist.barrier()

    quiet(body)


def test_an_expected_wait_ends_at_its_limit_and_with_its_block(monkeypatch):
    def left(now, thread=None):
        monkeypatch.setattr(expected, "monotonic", lambda: now)
        return expected.seconds_left(thread or threading.get_ident())

    assert not left(100)
    with pghardening.expected_wait(10):
        with pghardening.expected_wait(20):
            assert left(105) == 15
        assert [left(111), left(105), left(105, thread=1)] == [0, 5, 0]
    assert not left(106)
    with pytest.raises(ValueError, match="positive"), pghardening.expected_wait(0):
        pass


# The log


def test_the_readmes_example_gives_the_whole_message_once_and_the_peer_its_cause_and_fix():
    meeting = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    ran = python("-m", "torch.distributed.run", *meeting, EXAMPLES / "ragged_batch.py", env={"PGHARDENING": "1"})
    assert ran.returncode and len(re.findall(r"(?m)  rank 1  float32\[17\]  ragged", ran.stderr)) == 1, ran.stderr


def test_a_peer_gives_the_cause_and_the_fix_in_two_lines():
    def body(rank):
        let_launch_first(0)
        dist.all_reduce(torch.ones(1 + rank))

    cause, fix, _ = refused(body, "disagree", everywhere=True)[0].value.splitlines()
    assert has(cause, "their sizes differ", r"rank 1 float32\[2\]", "Connection closed") and has(fix, "^Fix: give")


def test_a_report_gets_through_the_jobs_own_logging_set_up():
    class Bare(logging.Formatter):
        def __init__(self):
            pass

        def format(self, record):
            return f"{record.version} {record.getMessage()}"

    def body(rank):
        make = logging.getLogRecordFactory()
        logging.setLogRecordFactory(lambda *args: (each := make(*args), setattr(each, "version", "v7"))[0])
        logging.getLogger("pghardening").handlers[0].setFormatter(Bare())
        logging.getLogger("pghardening").disabled = True  # as dictConfig does
        if rank == 0:
            load_the_data(until_logged="hang_report")

    assert has(job(body, env={"STALL_SECONDS": "1"})[1].log, r"v7 .*pghardening\[hang_report")


def test_the_error_of_a_rank_whose_log_goes_nowhere_is_in_its_peers(tmp_path):
    code = "dist.barrier()\nif rank: sys.stderr = open(os.devnull, 'w'); {}['label']\ndist.barrier()"
    assert has(forked(tmp_path, code), "KeyError: 'label'", "<string>:")


def test_a_handler_gets_each_finding_with_its_fields_and_the_line_at_the_start():
    port = free_port()

    def body(rank):
        records, handler = [], logging.Handler()
        handler.emit = records.append
        logging.getLogger("pghardening").addHandler(handler)
        logging.getLogger("pghardening").setLevel(logging.INFO)
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", seconds(20), 2, rank)
        let_launch_first(0)
        try:
            work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        except pghardening.HardeningError:
            dist.all_reduce(torch.ones(1))
        else:
            until(work.is_completed)
        return [
            (each.patch, each.kind, each.ranks) if hasattr(each, "kind") else each.getMessage()[20:] for each in records
        ]

    heard = [["pghardening is on, in the mode `on`"], [("rank_agreement", "mismatch", [0, 1])]]
    assert values(job(body, init=False)) == heard


# Commands


def test_status_is_one_screen_and_says_whether_it_is_on():
    unset, strict = (
        python("-m", "pghardening", "status", *more, env=env).stdout
        for more, env in [([], {}), (["--all"], {"PGHARDENING": "strict"})]
    )
    assert len(unset.splitlines()) < 45 and "It is off" in unset and "rank_agreement" not in unset
    assert unset.index("strided_views") < unset.index("p2p_handles") < unset.index("stacked_form")
    assert has(strict, "on, in the mode `strict`", "rank_agreement +Ranks that disagree", "Not needed")


def test_verify_gpu_says_so_without_a_gpu():
    ran = python("-m", "pghardening", "verify", "--gpu", "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (ran.returncode, "sees no GPU" in ran.stderr, json.loads(ran.stdout)["checks"]) == (1, True, [])


@pytest.mark.parametrize(
    ("word", "status", "fact"),
    [
        ("NaN", 0, "^first_nan\n"),
        ("hang", 0, "^Diagnoses\n  hang_report "),
        ("hints", 0, "partial_item"),
        ("zzz(", 2, "status --all"),
        ("hang_reprot", 2, "Did you mean hang_report"),
    ],
)
def test_explain_finds_a_patch_by_its_symptom(word, status, fact, capsys):
    assert cli.main(["explain", word]) == status
    assert has("".join(capsys.readouterr()), fact)


def test_report_names_each_run_has_json_and_survives_an_ascii_terminal(tmp_path):
    for sample in SAMPLES.glob("*/*.json"):
        finding = json.loads(sample.read_text())
        (tmp_path / sample.name).write_text(
            json.dumps({**finding, "text": finding["text"] + " \N{BEACH WITH UMBRELLA}"})
        )
    ran = python("-m", "pghardening", "report", tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert (
        has(ran.stdout, r"A run of broken_sample\.py, started 20", "may have run since") and "latest" not in ran.stdout
    )
    runs = json.loads(python("-m", "pghardening", "report", tmp_path, "--json").stdout)["runs"]
    assert [each["first_cause"] and each["first_cause"]["kind"] for each in runs] == [
        "failure",
        None,
        "kill",
        "failure",
    ]


@pytest.mark.parametrize("world", ['"many"', "10000000000000", "null"])
def test_inspect_survives_nonsense(world):
    store = dist.TCPStore("127.0.0.1", free_port(), 1, True)
    store.set(f"{PREFIX}job", f' {{"_":"LatestRun","name":"a","world":{world}}}')
    ran = python("-m", "pghardening", "inspect", f"127.0.0.1:{store.port}")
    assert (ran.returncode, "make no sense" in ran.stderr, "Traceback" in ran.stderr) == (1, True, False), ran.stderr


def test_inspect_after_every_rank_has_left():
    port = free_port()

    def body(rank):
        store = dist.TCPStore("127.0.0.1", port, is_master=rank == 2)
        if rank == 2:  # hosts the store, as torchrun does
            store.wait(["left0", "left1"])
            ran = python("-m", "pghardening", "inspect", f"127.0.0.1:{port}")
            return ran.stdout + ran.stderr
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        dist.destroy_process_group()
        return store.set(f"left{rank}", "")

    assert has(quiet(body, world=3, init=False)[2], r"\Aranks 0, 1: .*already finished")


def test_a_report_does_not_replace_the_correction_that_a_peer_has_just_filed(tmp_path, monkeypatch):
    def write(words, **details):
        monkeypatch.setattr(reports, "_written", set())  # each call stands for another rank
        reports.write("first_failure", "failure", words, Finding("", "", **details), "one failure")

    def let_the_peer_come_between(*args, **kwargs):
        monkeypatch.setattr(os, "makedirs", makedirs)
        write("the correction", is_correction=True)

    makedirs = os.makedirs
    monkeypatch.setattr(reports, "folder", str(tmp_path))
    monkeypatch.setattr(os, "makedirs", let_the_peer_come_between)
    write("the first guess")
    assert [json.loads(each.read_text())["text"] for each in tmp_path.iterdir()] == ["the correction"]
