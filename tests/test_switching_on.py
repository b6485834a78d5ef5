"""The ways to switch it on, and the commands."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import needs, python, since

ROOT = Path(__file__).parents[1]
RUN = ("-m", "pghardening", "run", "--")
IS_LOADED = "import sys; print('pghardening' in sys.modules)"
WORKER = """
import multiprocessing, sys

def report():
    import torch.distributed as dist
    sys.stdout.write(f"guarded={'pghardening' in type(dist.all_reduce).__module__}\\n")

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
"""


def test_import_loads_next_to_nothing():
    code = "import sys; before = set(sys.modules); import pghardening; print(*set(sys.modules) - before)"
    ours = {"pghardening", *(f"pghardening.core{each}" for each in ("", ".settings", ".errors", ".exit_status"))}
    assert ours <= set(python("-c", code).stdout.split()) <= {*ours, "__future__", "warnings"}


@pytest.mark.parametrize("is_broken", [False, True])
def test_from_a_zip_and_with_a_fault_in_the_import_hook(is_broken, tmp_path):
    shutil.copytree(ROOT / "pghardening", tmp_path / "tree" / "pghardening", ignore=shutil.ignore_patterns("*.pyc"))
    if is_broken:
        (tmp_path / "tree/pghardening/patches/collectives/overlap.py").write_text("1 / 0")
    archive = shutil.make_archive(str(tmp_path / "all"), "zip", tmp_path / "tree")
    code = "import pghardening as p, torch; print(p.__file__, *(r.state for r in p.status() if r.name == 'overlap'))"
    ran = python("-c", code, env={"PYTHONPATH": archive}, cwd=tmp_path)
    assert ran.stdout.split() == [f"{archive}/pghardening/__init__.py", "failed" if is_broken else "active"], ran.stderr
    assert ran.stderr.count("internal fault") == is_broken


def test_the_kill_switch_loads_no_patch():
    code = "import sys, pghardening, torch; print('pghardening.core.installer' in sys.modules)"
    assert python("-c", code, env={"PGHARDENING": "off"}).stdout == "False\n"


@pytest.mark.parametrize(("value", "loaded"), [("1", True), ("", False), (" ", False)])
def test_the_variable_alone(value, loaded):
    assert python("-c", IS_LOADED, env={"PGHARDENING": value}).stdout == f"{loaded}\n"


def test_a_typo_gets_one_warning_and_the_job_runs():
    ran = python("-c", "import pghardening; pghardening.enable(); print('ran')", env={"PGHARDENING": "stirct"})
    assert (ran.stdout, ran.stderr.count("Did you mean 'strict'?")) == ("ran\n", 1)


@since(2, 1)
@pytest.mark.parametrize("way", ["variable", "run", "sitecustomize"])
def test_it_reaches_spawned_children_of_torchrun_workers(way, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    (tmp_path / "sitecustomize.py").write_text("import pghardening")
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = "-m", "torch.distributed.run", *meeting, tmp_path / "worker.py"
    env = {"variable": {"PGHARDENING": "1"}, "sitecustomize": {"PYTHONPATH": str(tmp_path)}}.get(way)
    ran = python(*((*RUN, sys.executable) if way == "run" else ()), *command, env=env)
    assert ran.stdout == "guarded=True\n", ran.stderr


def test_run_also_runs_the_sitecustomize_that_it_hides(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 7")
    code = f"{IS_LOADED}; import sitecustomize; print(sitecustomize.MINE)"
    assert python(*RUN, sys.executable, "-c", code, env={"PYTHONPATH": str(tmp_path)}).stdout == "True\n7\n"


def test_run_passes_on_arguments_status_and_signals():
    assert python(*RUN, "echo", "$HOME; --help", "--").stdout == "$HOME; --help --\n"
    assert python(*RUN, "sh", "-c", "exit 7").returncode == 7
    assert python(*RUN, "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("run -- no-such-command", 127, "no-such-command: command not found"),
        ("run", 2, "the command is missing"),
        ("verify glo_device", 2, "Did you mean gloo_device?"),
        ("explain overlaps", 2, "Did you mean overlap?"),
    ],
)
def test_bad_commands_say_what_is_missing(arguments, code, words):
    ran = python("-m", "pghardening", *arguments.split())
    assert (ran.returncode, words in ran.stderr, "Traceback" in ran.stderr) == (code, True, False)


def test_verify_names_a_missing_library():
    ran = python("-m", "pghardening", "verify", "ncclx_colltrace", env={"PYTHONPATH": ""})
    assert (ran.returncode, "torchcomms is not installed" in ran.stdout) == (1, True)


@pytest.mark.parametrize(
    "check",
    [
        "None",  # it does nothing
        "PATCH.refuse('no', 'none') if len(call.views) == 1 and not call.views[0].is_dense else None",
    ],
)
def test_verify_fails_when_a_repair_does_not_hold(check):
    code = (
        "import sys; from pghardening import cli; from pghardening.patches.collectives.strided_views import PATCH;"
        f"from pghardening.calls.dispatch import checkers; checkers[PATCH] = lambda call: {check};"
        "sys.exit(cli.main(['verify', 'strided_views']))"
    )
    ran = python("-c", code)
    assert (ran.returncode, "FAILS" in ran.stdout) == (1, True)


def test_explain():
    output = python("-m", "pghardening", "explain", "megatron_repr").stdout
    assert all(word in output for word in ("Symptom", "Cause", "0.16", "Megatron-LM/pull/3753"))


def test_status_as_json():
    ran = python("-m", "pghardening", "status", "--json", env={"PGHARDENING_OVERLAP": "0"})
    status = json.loads(ran.stdout)
    states = {each["name"]: each["state"] for each in status["patches"]}
    assert [states[name] for name in ("gloo_device", "overlap", "ncclx_colltrace")] == [
        "active",
        "off",
        "not needed",
    ]
    assert status["versions"]["torch"]


@needs("build")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":  # through the sdist
        python("-m", "build", clone, check=True)
        (origin,) = (clone / "dist").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *command.split()], cwd=clone, check=True, capture_output=True)
        origin = f"git+file://{clone}"
    python("-m", "pip", "install", "--no-deps", "--target", site, origin, check=True)
    assert (site / "pghardening.pth").exists()
    assert (site / "pghardening" / "py.typed").exists()
    code = "from pghardening import cli; print(cli.__file__); cli.main(['verify', 'gloo_device'])"
    output = python("-c", code, env={"PYTHONPATH": str(site)}, cwd=tmp_path).stdout
    assert output.startswith(str(site))
    assert "gloo_device: holds" in output
