"""Put on PYTHONPATH by `pghardening run`. Enables pghardening, then runs the sitecustomize that it hides."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

try:
    import pghardening  # noqa: F401
except ImportError as error:
    print(f"pghardening: {sys.executable} runs unguarded: {error}", file=sys.stderr)

_here = os.path.dirname(os.path.realpath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _here]
_hidden = PathFinder.find_spec("sitecustomize")
if _hidden and _hidden.loader:
    sys.modules["sitecustomize"] = module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
