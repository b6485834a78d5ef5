"""The `pghardening` command."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
from functools import partial
from typing import Sequence

from .. import __version__
from ..core import settings
from ..core.limits import LIMITS
from . import explain, inspect, report, run, status, verify, verify_gpu


def _verify(command: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    known = verify_gpu.CHECKS if given.gpu else settings.patch_names()
    names = [each.strip().lower().replace("-", "_").rpartition("/")[2] for each in given.names]
    for typed, name in zip(given.names, names):
        if name not in known:
            what = "check" if given.gpu else "patch"
            command.error(f"there is no {what} {typed!r}. Did you mean {settings.nearest(name, known)}?")
    if given.json and not given.gpu:
        command.error("--json needs --gpu")
    return verify_gpu.show(names, given.json) if given.gpu else verify.show(names)


def _inspect(command: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    if given.watch and (given.prometheus or given.trace is not None):
        command.error("--watch goes with neither --prometheus nor --trace")
    return inspect.run(
        inspect.Request(given.address, given.pid, given.json, given.prometheus, given.trace, given.watch)
    )


def _add_inspects_options(command: argparse.ArgumentParser) -> None:
    job = command.add_mutually_exclusive_group()
    meaning = "its store or rendezvous; default: MASTER_ADDR:MASTER_PORT, or else your jobs on this host"
    job.add_argument("address", nargs="?", metavar="HOST:PORT", help=meaning)
    job.add_argument("--pid", type=int, help="one of its ranks on this host, or their launcher")
    form = command.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--prometheus", action="store_true", help="print metrics for a textfile collector")
    form.add_argument("--trace", metavar="FILE", help="write the ranks' recent calls as a timeline for Perfetto")
    command.add_argument("--watch", action="store_true", help="ask again every two seconds, until the job ends")
    command.set_defaults(act=partial(_inspect, command))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pghardening", description="Hardens distributed PyTorch.")
    parser.add_argument("--version", action="version", version=f"pghardening {__version__}")
    commands = parser.add_subparsers(dest="COMMAND", required=True)

    command = commands.add_parser("status", help="show whether it is on, and which bugs the installed libraries have")
    command.add_argument("--all", action="store_true", help="list every patch")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.set_defaults(act=lambda given: status.show(given.json, given.all))

    command = commands.add_parser("explain", help="describe a patch, or find one by its symptom")
    command.add_argument("words", nargs="+", metavar="WORD", help="a patch, a kind, or words such as `nan` or `hang`")
    command.set_defaults(act=lambda given: explain.find(" ".join(given.words)))

    command = commands.add_parser("verify", help="meet each bug on real ranks, without and with its patch")
    command.add_argument("names", nargs="*", metavar="NAME", help="patches, or checks of --gpu; default: all")
    command.add_argument("--gpu", action="store_true", help="prove instead that it is harmless and works on these GPUs")
    command.add_argument("--json", action="store_true", help="print JSON (with --gpu)")
    command.set_defaults(act=partial(_verify, command))

    _add_inspects_options(commands.add_parser("inspect", help="ask a live job where each of its ranks is"))

    command = commands.add_parser("report", help="tell a job's story from its PGHARDENING_REPORT_DIR")
    command.add_argument("folder", metavar="DIR")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.set_defaults(act=lambda given: report.show(given.folder, given.json))

    command = commands.add_parser("run", help="run a command with pghardening on", usage="%(prog)s -- COMMAND...")
    command.add_argument("command", nargs=argparse.REMAINDER)
    command.set_defaults(act=lambda given: run.execute(given.command))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    LIMITS.set_patience(settings.Settings(os.environ).patience)
    if sys.stdout is None:  # it is closed
        sys.stdout = io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a message may hold what the terminal can't show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = given.act(given)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os._exit(1)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return int(code)
