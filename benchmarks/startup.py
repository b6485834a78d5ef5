"""The time to import pghardening, alone and as a share of importing torch."""

import subprocess
import sys
from statistics import median

from harness import show

ALONE = "import time; start = time.perf_counter(); import pghardening; print(time.perf_counter() - start)"
# Importing it last does all the same work, and also has to rebind aliases.
AFTER_TORCH = """
import time; start = time.perf_counter()
import torch; middle = time.perf_counter()
import pghardening; print((time.perf_counter() - middle) / (middle - start))
"""


def measure(code):
    return median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7))


if __name__ == "__main__":
    show("import pghardening, without torch", measure(ALONE) * 1e3, 15, unit="ms")
    show("added to import torch", measure(AFTER_TORCH) * 100, 10, unit="%")
