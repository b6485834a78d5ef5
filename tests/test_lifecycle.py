"""Every patch goes through the same life cycle."""

import copy
import functools
import inspect
import json
import pickle
import sys
import time

import pytest
import torch
import torch.distributed as dist
import wrapt
from jobs import alone, job, python, record, repaired, values

import pghardening
from pghardening.calls import dispatch
from pghardening.cli import libraries, verify
from pghardening.core.patch import load_patches
from pghardening.reproductions._declaring import Reproduction

AFFECTED = {"NCCLX_AFFECTED": "1", "HINTS": "on"}


@pytest.fixture(params=sorted(load_patches()))
def patch(request):
    return usable(request.param)


def usable(name):
    """Returns the patch, or skips the test if this release does not need or support it."""
    patch = load_patches()[name]
    missing = libraries.load(patch)
    if missing:
        pytest.skip(missing)
    state = _states()[patch.name]
    if state != "active":
        assert state == "not needed" or patch.name in _unsupported(), state
        pytest.skip(f"{state} on this release")
    return patch


@functools.lru_cache(maxsize=None)
def _survey():
    def body():
        for patch in load_patches().values():
            libraries.load(patch)
        absent = {each.name for each in pghardening.status() if "has no module" in each.reason}
        unsupported = {name for name, patch in load_patches().items() if patch.unsupported}
        return {each.name: each.state for each in pghardening.status()}, absent | unsupported

    return alone(body, env=AFFECTED).value


def _states():
    return _survey()[0]


def _unsupported():
    return _survey()[1]


def attribute_of(patch):
    """The owner and name of one function that the patch wraps, and if there is one, can't do without."""
    for target in sorted((target for target, _ in patch.guards), key=lambda each: (each.optional, not each.parameters)):
        *path, name = target.path.split(".")
        owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), path, sys.modules.get(target.module))
        if hasattr(owner, name):
            return owner, name
    raise AssertionError(f"{patch.name} wraps nothing")


def held_by(owner, name):
    return inspect.getattr_static(owner, name)


def function_of(owner, name):
    return getattr(held_by(owner, name), "__func__", held_by(owner, name))


def late(patch, body):
    return alone(body, bare=(0,), env={**AFFECTED, "ONLY": patch.name})


def foreign_wrapper(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def states_after(first, second):
    modules = sorted(
        {each for patch in load_patches().values() if not libraries.load(patch) for each in patch.modules}
        & set(sys.modules)
    )
    imports = {"libraries": ", ".join(modules), "pghardening": "pghardening"}
    code = f"import json, {imports[first]}, {imports[second]}; print(json.dumps(pghardening.status()))"
    ran = python("-c", code, env={f"PGHARDENING_{name}": value for name, value in AFFECTED.items()})
    return {each["name"]: each["state"] for each in json.loads(ran.stdout.splitlines()[-1])}


def test_either_import_order():
    before, after = states_after("pghardening", "libraries"), states_after("libraries", "pghardening")
    assert before == after
    installed = [name for name, patch in load_patches().items() if libraries.is_installed(patch)]
    assert {name for name in installed if before[name] not in ("active", "not needed")} <= _unsupported()


def test_enabled_twice_and_disabled(patch):
    def body():
        owner, name = attribute_of(patch)
        original = held_by(owner, name)
        pghardening.enable()
        wrapper = held_by(owner, name)
        pghardening.enable()
        assert held_by(owner, name) is wrapper is not original
        assert function_of(owner, name).__wrapped__ is getattr(original, "__func__", original)
        assert record(patch.name).state == "active"
        pghardening.disable()
        pghardening.disable()
        assert held_by(owner, name) is original
        assert record(patch.name).state == "off"

    late(patch, body)


def test_over_another_wrapper(patch):
    def body():
        owner, name = attribute_of(patch)
        foreign = foreign_wrapper(function_of(owner, name))
        setattr(owner, name, foreign)
        pghardening.enable()
        assert record(patch.name).state == "active"
        pghardening.disable()
        assert held_by(owner, name) is foreign

    late(patch, body)


def test_under_another_wrapper(patch):
    def body():
        owner, name = attribute_of(patch)
        pghardening.enable()
        foreign = wrapt.wrap_function_wrapper(owner, name, lambda wrapped, _, args, kwargs: wrapped(*args, **kwargs))
        pghardening.disable()
        assert held_by(owner, name) is foreign
        pghardening.enable()
        assert record(patch.name).state == "active"

    late(patch, body)


@pytest.mark.parametrize("change", ["missing", "signature"])
def test_target_has_changed(patch, change):
    def body():
        owner, name = attribute_of(patch)
        target = next(each for each, _ in patch.guards if each.path.split(".")[-1] == name)
        if change == "missing" and target.optional:
            return None, name
        if change == "signature":
            setattr(owner, name, lambda something, different: "ran")
        elif name == "__repr__":  # every class has one
            delattr(sys.modules[owner.__module__], owner.__name__)
        elif isinstance(owner, type):  # a base class may have one too
            setattr(owner, name, None)
        else:
            delattr(owner, name)
        pghardening.enable()
        assert change == "missing" or getattr(owner, name)(1, 2) == "ran"
        return record(patch.name), name

    status, name = late(patch, body).value
    if status is None:
        pytest.skip("some releases lack its target")
    assert status.state == "failed"
    assert name in status.reason


def test_the_fault_is_still_upstream_and_the_patch_holds(patch):
    if patch.name == "broadcast_overflow":
        pytest.skip("test_broadcast_overflow.py runs it")
    if patch.name in ("killed_rank", "stalled_launcher", "stopped_job"):
        pytest.skip("torchrun is slow to start, so only `pghardening verify` runs it without the patch too")
    verdict = alone(lambda: verify.judge(patch), env=AFFECTED).value
    if verdict.word == "can't run":
        pytest.skip(verdict.reason)
    assert verdict.word == "holds", verdict


def test_a_rank_that_hangs_beside_one_that_refuses_is_a_failure():
    def program(rank):
        time.sleep(300 * rank)
        dist.send(torch.ones(1), 2)

    def body():
        verify._reproduction_of = lambda patch: Reproduction(program, must_work=False, world=2, seconds=1)
        verdict = verify.judge(load_patches()["peer_ranks"])
        return verdict.word, verdict.patched.ending

    assert alone(body).value == ("FAILS", "hung")


def test_a_moved_module_is_a_failure(tmp_path):
    (tmp_path / "megatron" / "core").mkdir(parents=True)
    (tmp_path / "megatron" / "core" / "__init__.py").touch()
    code = (
        "import pghardening, megatron.core; print([r.state for r in pghardening.status() if r.name == 'megatron_repr'])"
    )
    assert python("-c", code, env={"PYTHONPATH": str(tmp_path)}).stdout == "['failed']\n"


@pytest.mark.parametrize("place", ["over", "under"])
def test_guards_and_another_wrapper_both_run_once(place):
    def body(rank):
        calls, matrix = [], torch.ones(2, 2)
        if place == "under":
            pghardening.enable()
        inner = dist.all_reduce
        dist.all_reduce = lambda *args, **kwargs: calls.append(inner(*args, **kwargs))
        pghardening.enable()
        dist.all_reduce(matrix[:, 0])
        return len(calls), matrix.tolist()

    assert repaired("strided_views", body, bare=(0, 1)) == [(1, [[2, 1], [2, 1]])] * 2


def test_aliases_follow_a_late_enable_and_a_disable():
    def body():
        module = sys.modules["aliasing"] = type(sys)("aliasing")
        original = module.renamed = dist.all_reduce
        pghardening.enable()
        assert module.renamed is dist.all_reduce is not original
        pghardening.disable()
        assert module.renamed is original

    alone(body, bare=(0,))


def test_a_fault_in_shared_code_blames_no_single_patch():
    def body(rank):
        dispatch._plan = lambda *arguments: {}["ours"]
        dist.all_reduce(torch.ones(1))
        return {record(name).reason for name in ("forked_child", "overlap")}

    outcomes = job(body, faulty=True)
    assert values(outcomes) == [{"internal fault in shared code, KeyError: 'ours'"}] * 2
    assert (outcomes[0].log.count("internal fault"), "forked_child" in outcomes[0].log) == (1, False)


def test_wrappers_pickle_and_copy():
    def body():
        reduce = functools.partial(dist.all_reduce)
        assert pickle.loads(pickle.dumps(copy.deepcopy(reduce))).func is dist.all_reduce

    alone(body)


@pytest.mark.parametrize("moment", ["check", "before", "after"])
def test_a_fault_of_ours_is_logged_once_and_upstream_runs_once(moment):
    def guard(invocation):
        if moment == "after":
            yield
        invocation["tensor"] = None
        raise KeyError("ours")

    def body(rank):
        dispatch.checkers[load_patches()["overlap"]] = lambda call: {}["ours"] if moment == "check" else guard
        tensor = torch.ones(1)
        dist.all_reduce(tensor)
        dist.all_reduce(tensor)
        return tensor.item(), record("overlap").state

    outcomes = job(body, faulty=True)
    assert values(outcomes) == [(4, "failed")] * 2
    assert outcomes[0].log.count("internal fault") == 1


def test_a_patch_that_is_not_needed_says_so_though_its_shared_guards_are_in_place():
    patch = usable("stale_input_hooks")

    def body():
        sys.modules["torch.distributed.pipelining.stage"]._RecvInfo.take_buffer = None  # as in a mended release
        pghardening.enable()
        return record(patch.name).state

    assert late(patch, body).value == "not needed"
