"""Runs each program of train.py under torchrun, without and with pghardening, then with planted mistakes."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

TRAIN = Path(__file__).with_name("train.py").resolve()
CORRECT = [
    "ddp",
    "fsdp2",
    "tensor_parallel",
    "pipelining",
    "checkpointing",
    "compiled",
    "accelerate",
    "lightning",
    "torchrec",
]


def torchrun(arguments, setting):
    """Returns the output, and each rank's result if it has one."""
    launcher = ["timeout", "300", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PGHARDENING": setting, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, *meeting, TRAIN, *arguments]
        ran = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        results = [json.loads(file.read_text()) for file in sorted(Path(folder).glob("result*.json"))]
    return ran.stdout + ran.stderr, [] if ran.returncode else results


def check_correct(name):
    (stock_output, stock), (output, guarded) = torchrun([name], ""), torchrun([name], "1")
    if not stock or not guarded:
        return False, output if stock else stock_output
    is_active = all("rank_agreement" in result.pop("active") for result in guarded)
    is_same = guarded == [{key: each[key] for key in guarded[0]} for each in stock]
    if not is_active or not is_same or "pghardening" in output.replace(sys.prefix, "").replace(str(TRAIN), ""):
        return False, f"active: {is_active}\n{stock}\n{guarded}\n{output}"
    return (
        True,
        f"{len(stock[0]['losses'])} identical losses a rank, {stock[0]['graph_breaks']} graph breaks both ways",
    )


def check_mistake(arguments, line):
    output, _ = torchrun(arguments, "1")
    messages = re.findall(r"pghardening\[.*?Turn off", output, re.S)
    found = next((message for message in messages if f"train.py:{line}" in message), None)
    return bool(found), found.partition("\n[rank")[0] if found else output


def main(names):
    lines = TRAIN.read_text().splitlines()
    planted = {line.partition("# planted: ")[2]: number for number, line in enumerate(lines, 1) if "# planted" in line}
    failed = 0
    for name in names or [*CORRECT, *planted]:
        passed, detail = check_mistake(name.split(), planted[name]) if name in planted else check_correct(name)
        print(f"{'ok  ' if passed else 'FAIL'} {name}: {detail[-6000:]}", flush=True)
        failed += not passed
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
