"""PyTorch's tests that are not in its wheel, from a checkout. They check their own numbers.

Those that don't pass on stock are left out: they need a GPU, or the checkout is of another release.
"""

import importlib.util
import multiprocessing
import os
import re
import sys
import traceback
import unittest
from pathlib import Path

from torch.testing._internal.common_distributed import MultiProcContinuousTest, MultiProcessTestCase

FOLDER = Path(os.environ["PYTORCH_CHECKOUT"], "test/distributed")
FILES = {
    "DTensor": [
        "tensor/test_api.py",
        "tensor/test_dtensor.py",
        "tensor/test_embedding_ops.py",
        "tensor/test_redistribute.py",
        "tensor/test_tensor_ops.py",
        "tensor/parallel/test_tp_style.py",
    ],
    "checkpoint": ["checkpoint/test_file_system_checkpoint_cpu.py"],
    "FSDP2": ["_composable/fsdp/test_fully_shard_state_dict.py", "_composable/fsdp/test_fully_shard_training.py"],
    "pipelining": ["pipelining/test_schedule.py"],
}
SLOW = re.compile(r"test_dtensor_save_load_import$|test_index$|TestSchedulePlan")


def cases(file):
    """Those that start no ranks, or new ones for each test. A file that can't be imported has none."""
    sys.path.append(str(file.parent))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit):
        traceback.print_exc()
        return []
    every = [case for suite in unittest.TestLoader().loadTestsFromModule(module) for case in suite]
    every = [case for case in every if not SLOW.search(case.id())]
    return [case for case in every if not isinstance(case, MultiProcContinuousTest)]


def job_of(case, area):
    def job(rank, world):
        if isinstance(case, MultiProcessTestCase):
            ours, _theirs = multiprocessing.Pipe()
            type(case)._run(rank, case._testMethodName, os.path.abspath("store"), ours)
        else:
            result = unittest.TextTestRunner().run(unittest.TestSuite([case]))
            assert result.wasSuccessful() and not result.skipped

    job.project, job.optional = f"{PROJECT}: {area}", True
    return case.id(), case.world_size if isinstance(case, MultiProcessTestCase) else 1, job


PROJECT = "PyTorch's tests"
JOBS = [job_of(case, area) for area, files in FILES.items() for file in files for case in cases(FOLDER / file)]
JOBS = [(title, world, job) for title, world, job in JOBS if world]  # some take a rank for each GPU
