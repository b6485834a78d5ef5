"""How `inspect` finds a job and exports what it sees, and how the commands take what people type."""

import json
import os
import signal as signals
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from jobs import after, free_port, has, needs, python, quiet, refused, seconds, signal, since

from pghardening import cli
from pghardening.cli import addresses, exports, inspect
from pghardening.peers.analysis.places import Place
from pghardening.peers.outside import Address
from pghardening.peers.records.calls import RecentCall


@since(2, 4)
def test_inspect_finds_a_job_by_a_process_or_by_itself_and_traces_who_came_late(tmp_path):
    port = free_port()

    def body(rank):
        if rank == 2:
            after("ready")
            pid = int((tmp_path / "pid").read_text())
            found = [addresses.find(None, each) for each in (pid, os.getppid(), None)]
            status = cli.main(["inspect", "--pid", str(pid), "--trace", str(tmp_path / "trace.json")])
            signal("inspected")
            return [Address("127.0.0.1", port) in each for each in found], status
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", seconds(60), 2, rank)
        after("launched") if rank else None
        work = dist.all_reduce(torch.ones(1), async_op=True)
        signal("launched")
        work.wait()
        if rank:
            (tmp_path / "pid").write_text(str(os.getpid()))
            signal("ready")
        return after("inspected")

    assert quiet(body, world=3, init=False)[2] == ([True] * 3, 0)
    slices = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert [(each["name"], each["args"]["last rank"]) for each in slices] == [("all_reduce", 1)] * 2


@since(2, 4)
def test_inspect_takes_the_rendezvous_endpoint_and_torchrun_names_the_script(tmp_path):
    endpoint = f"127.0.0.1:{free_port()}"
    script = (
        "import time, torch.distributed as d; d.init_process_group('gloo'); d.barrier(); print('ready', flush=True)"
    )
    (tmp_path / "train.py").write_text(f"{script}; time.sleep(200)")
    flags = "--nproc-per-node=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--local-addr=127.0.0.1"
    command = sys.executable, "-m", "torch.distributed.run", *flags, tmp_path / "train.py", "--token=secret"
    env = {**os.environ, "PGHARDENING": "1", "PGHARDENING_REPORT_DIR": str(tmp_path / "reports")}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as launcher:
        assert any(b"ready" in line for line in launcher.stdout)
        seen = python("-m", "pghardening", "inspect", endpoint)
        launcher.terminate()
    assert has(seen.stdout, "ranks? 0", "train.py:1"), seen
    assert {json.loads(each.read_text())["command"] for each in tmp_path.glob("reports/*.json")} == {"train.py"}


@needs("prometheus_client")
def test_prometheus_reads_the_metrics():
    from prometheus_client.parser import text_string_to_metric_families

    metrics = {"step": 7, "step_seconds": 0.25, "loader_share": 0.5}
    place = Place(3, 'a"b\\c', state="waiting", idle_seconds=2.0, metrics=metrics, findings={"hang_report": 1})
    families = text_string_to_metric_families(exports.prometheus({"node1:29500": [place, Place(4)]}) + "\n")
    samples = [each for family in families for each in family.samples if each.value and each.labels.get("rank") == "3"]
    assert {each.labels["host"] for each in samples} == {'a"b\\c'}
    assert [(each.name[12:], *list(each.labels.values())[3:], each.value) for each in samples] == [
        ("rank_state", "waiting", 1),
        ("idle_seconds", 2),
        ("step_seconds", 0.25),
        ("step_share", "loader", 0.5),
        ("findings_total", "hang_report", 1),
    ]


def test_a_traces_slices_end_at_the_last_launch_and_never_overlap():
    def calls(*times):
        return [RecentCall("g", at, "barrier", f"barrier #{at} of g", "", "x:1", 1, t) for at, t in enumerate(times)]

    events = exports.trace({0: calls(10, 11), 1: calls(12, 13)}, {})["traceEvents"]
    assert [(each["ts"], each["dur"]) for each in events if each["ph"] == "X"] == [
        (0, 10**6),
        (10**6, 2 * 10**6),
        (2 * 10**6, 1),
        (3 * 10**6, 1),
    ]


def test_a_search_that_finds_no_job(monkeypatch, capsys):
    monkeypatch.setattr(addresses.signposts, "of_this_user", list)
    assert inspect.run(inspect.Request()) == 1
    assert inspect.run(inspect.Request(as_prometheus=True)) == 0
    assert inspect.run(inspect.Request(pid=-1)) == 2
    out, err = capsys.readouterr()
    assert "\npghardening_jobs 0\n" in out and has(err, "no job of yours", "no process -1")


@pytest.mark.parametrize(
    ("pasted", "patch"),
    [
        ("oom", "killed_rank"),
        ("NCCL timeout", "hang_report"),
        (
            "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=812, OpType=ALLREDUCE)",
            "hang_report",
        ),
        ("RuntimeError: Expected to have finished reduction in the prior iteration", "ddp_errors"),
        ("pghardening[overlap]: the output of all_gather overlaps", "overlap"),
    ],
)
def test_explain_takes_what_people_paste(pasted, patch, capsys):
    assert cli.main(["explain", pasted]) == 0
    assert has(capsys.readouterr().out, rf"(?m)^ *{patch}\b")


def test_status_lists_no_bug_of_a_library_that_is_not_imported():
    code = "import pghardening, torch; print({s.state for s in pghardening.status() if s.name.startswith('megatron')})"
    assert python("-c", code).stdout == "{'waiting'}\n"


def test_a_closed_stdout_ctrl_c_and_an_unknown_home_print_no_traceback(monkeypatch, capsys):
    ran = python("-m", "pghardening", "explain", "hang", preexec_fn=lambda: os.close(1))
    assert (ran.returncode, ran.stderr) == (0, "")
    assert cli.main(["report", "~no_such_user/reports"]) == 1
    monkeypatch.setattr(cli.explain, "find", lambda _: signals.default_int_handler(signals.SIGINT, None))
    assert cli.main(["explain", "hang"]) == 130
    assert "No such file" in capsys.readouterr().err


def test_gloo_is_said_not_to_take_nccls_syntax():
    def body(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "^docker"
        dist.new_group()

    refused(body, "NCCL's syntax")
