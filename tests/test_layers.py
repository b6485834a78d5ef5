"""Each layer imports only from those before it, and no module imports itself by way of others."""

import ast
import re
from functools import lru_cache
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "pghardening"
LAYERS = [
    "core",
    "peers.records",
    "peers.analysis",
    "peers.protocol",
    "calls",
    "peers.io",
    "peers",
    "steps",
    "patches",
    "testbed",
    "reproductions",
    "cli",
]
FILES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


TREES = {module: ast.parse(path.read_text()) for module, path in FILES.items()}


@lru_cache(maxsize=None)
def imports_of(module):
    return list(_imports_of(module))


def _imports_of(module):
    tree = TREES[module]
    for_types = {
        id(each)
        for node in ast.walk(tree)
        if getattr(getattr(node, "test", 0), "id", "") == "TYPE_CHECKING"
        for each in node.body
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and id(node) not in for_types:
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{source}.{each.name}" if f"{source}.{each.name}" in FILES else source for each in node.names)


def layer_of(module):
    return next((at for at, layer in enumerate(LAYERS) if f"{module}.".startswith(f"pghardening.{layer}.")), None)


def test_imports_point_one_way():
    for module in filter(lambda each: layer_of(each) is not None, FILES):
        assert [each for each in imports_of(module) if (layer_of(each) or 0) > layer_of(module)] == [], module


def test_there_is_no_import_circle():
    remaining = {module: set(imports_of(module)) & set(FILES) for module in FILES}
    while remaining:
        leaves = [module for module, needed in remaining.items() if not needed & set(remaining)]
        assert leaves, sorted(remaining)
        for module in leaves:
            del remaining[module]


def test_the_protocol_has_no_socket_thread_clock_or_torch():
    pure = {
        "__future__",
        "collections",
        "contextlib",
        "array",
        "dataclasses",
        "enum",
        "operator",
        "functools",
        "itertools",
        "heapq",
        "json",
        "re",
        "statistics",
        "typing",
        "zlib",
        "pghardening.core.finding",
        "pghardening.core.frameworks",
        "pghardening.core.limits",
        "pghardening.core.parties",
        "pghardening.core.paths",
        "pghardening.core.text",
    }
    layers = range(LAYERS.index("peers.records"), LAYERS.index("peers.protocol") + 1)
    for module in filter(lambda each: layer_of(each) in layers, FILES):
        assert {each for each in imports_of(module) if layer_of(each) not in layers} <= pure, module


def test_patches_keep_out_of_the_sessions_insides():
    interface = {f"pghardening.peers.{name}" for name in ("job", "facts", "consent", "outside", "roll_caller")}
    interface |= {"pghardening.peers.records.last_states", "pghardening.peers.records"}
    for module in filter(lambda each: layer_of(each) == LAYERS.index("patches"), FILES):
        assert {each for each in imports_of(module) if each.startswith("pghardening.peers")} <= interface, module


def test_a_statement_assigns_one_thing():
    for module, tree in TREES.items():
        for node in filter(lambda each: isinstance(each, ast.Assign), ast.walk(tree)):
            is_packed = isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
            assert len(node.targets) == 1 and not is_packed, f"{module}:{node.lineno}"


def test_only_the_listed_modules_compile_code_or_call_c():
    for module, path in FILES.items():
        called = {
            getattr(node.func, "id", "") for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)
        }
        assert not called & {"eval", "exec"} or module.endswith(".method_wrapper"), module
        callers_of_c = ".exit_status", ".signals", ".device", ".streams", ".rendezvous", ".sigterm_mark"
        assert "ctypes" not in imports_of(module) or module.endswith(callers_of_c), module


def test_one_module_touches_the_device():
    touches = re.compile(
        r"^torch\.(cuda|xpu|accelerator)\b|_C\._cuda|pin_memory|non_blocking=|record_(stream|event)|\bcu(da)?[A-Z]"
    )
    in_a_job = [module for module in FILES if (layer_of(module) or 0) <= LAYERS.index("patches")]
    for module in set(in_a_job) - {"pghardening.core.device"}:
        nodes = ast.walk(ast.parse(FILES[module].read_text()))
        code = [node for node in nodes if isinstance(node, (ast.Attribute, ast.keyword))]
        words = [f"{node.arg}=" if isinstance(node, ast.keyword) else dotted(node) for node in code]
        assert [each for each in words if touches.search(each)] == [], module


def dotted(node):
    return f"{dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")
