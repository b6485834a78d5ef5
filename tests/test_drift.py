"""Fails when upstream or the docs move away from us. test_lifecycle.py fails when a bug is fixed upstream."""

import inspect
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import python, since

from pghardening.calls.table import BATCH, OPERATORS, SPECS

ROOT = Path(__file__).parents[1]


def test_the_table_knows_every_public_collective():
    def communicates(function):
        names = set(inspect.signature(function).parameters)
        carries_data = any(word in name for name in names for word in ("tensor", "obj", "input", "output"))
        return "async_op" in names or ("group" in names and carries_data)

    public = {
        name for name, each in vars(dist).items() if name[0] != "_" and inspect.isfunction(each) and communicates(each)
    }
    assert {"all_reduce", "send", "barrier", "gather_object"} <= public
    assert public - {spec.name for spec in SPECS} - {BATCH.path} == set()


@since(2, 4)
def test_the_table_knows_every_operator_and_where_its_group_is():
    names = {name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")}
    for name in names - {"check_for_nan"}:
        arguments = [each.name for each in getattr(torch.ops.c10d, name).default._schema.arguments]
        assert OPERATORS[name].parameters["group"] == 1 + arguments.index("process_group")


def test_the_page_of_patches_is_current():
    page = python(ROOT / "tools" / "patches_page.py").stdout
    assert page == (ROOT / "docs" / "patches.md").read_text(), "run: tools/patches_page.py > docs/patches.md"
