import importlib
import inspect
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from jobs import error_of, has, job, quiet, said, since, values

from pghardening.calls import groups
from pghardening.calls.call import Call
from pghardening.calls.table import SPECS
from pghardening.patches.collectives import gloo_device

TENSOR_CALLS = [
    spec for spec in SPECS if hasattr(dist, spec.name) and (spec.reads or spec.writes) and not spec.carries_objects
]


def arguments(spec, tensor, rank):
    given = {
        name: [tensor(), tensor()] if "list" in name or name == "tensors" else tensor()
        for name in (spec.reads, spec.writes)
        if name
    }
    return {**given, **({spec.peer: 1 - rank if spec.is_p2p else rank} if spec.peer else {})}


def foreign():
    return torch.ones(2, device="meta" if torch.__version__ < "2" else "lazy")


def test_every_call_refuses_a_foreign_device():
    def body(rank):
        if torch.__version__ >= "2":
            importlib.import_module("torch._lazy.ts_backend").init()
        for spec in TENSOR_CALLS:
            error = error_of(getattr(dist, spec.name), **arguments(spec, foreign, rank))
            assert has(
                error,
                f"{spec.name} on rank {rank}",
                f"`{spec.reads or spec.writes}|`{spec.writes}",
                "lazy|meta",
                "gloo",
                "serves cpu",
                "Fix",
            )

    quiet(body)


@since(2, 1)
def test_every_call_refuses_the_cpu_on_a_cuda_only_group():
    def body(rank):
        group = dist.new_group(backend="cuda:gloo")
        for spec in TENSOR_CALLS:
            error = error_of(getattr(dist, spec.name), group=group, **arguments(spec, lambda: torch.ones(2), rank))
            assert has(error, spec.name, "is on cpu", "gloo", "cpu:gloo,cuda:nccl")
        batch = [dist.P2POp(dist.isend, torch.ones(1), 1 - rank, group)]
        assert has(error_of(dist.batch_isend_irecv, batch), "batch_isend_irecv", "is on cpu")

    quiet(body)


def test_cuda_tensors_by_their_metadata():
    """A stand-in for a GPU: the check sees nothing but this description of a tensor."""

    def body(rank):
        def call(name):
            tensor = SimpleNamespace(dtype=torch.float32, shape=torch.Size([2]), device=torch.device("cuda", 0))
            vars(tensor).update(layout=torch.strided, stride=lambda: (1,), is_contiguous=lambda: True)
            spec = next(each for each in SPECS if each.name == name)
            return Call(
                spec, groups.find(None), {"tensor": tensor, "tensors": [tensor], "src": 1 - rank, "dst": 1 - rank}
            )

        assert gloo_device.check(call("all_reduce")) is None
        for name in ("send", "irecv", "all_reduce_coalesced"):
            assert has(error_of(gloo_device.check, call(name)), "cuda:0", "serves cpu for this call", "nccl")

    quiet(body)


@since(2, 13)
def test_meta_tensors_pass():
    assert quiet(lambda rank: dist.all_reduce(torch.ones(2, device="meta"))) == [None, None]


@since(2, 4)
def test_unknown_backends_are_left_alone():
    def body(rank):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
        return dist.all_reduce(torch.ones(1).expand(3))

    assert quiet(body, "no session", world=1, init=False) == [None]


@since(2, 1)
def test_warn_mode_warns_once_a_line_and_lets_upstream_speak():
    def body(rank):
        group = dist.new_group(backend="cuda:gloo")
        for _ in range(3):
            with pytest.raises(RuntimeError, match=r"^No backend type"):
                dist.all_reduce(torch.ones(1), group=group)
        return inspect.currentframe().f_lineno - 1

    outcomes = job(body, mode="warn")
    assert [f"test_gloo_device.py:{values(outcomes)[0]}" in each for each in said(outcomes)] == [True, True]
