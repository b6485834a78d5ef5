import pytest
import torch
import torch.distributed as dist
from jobs import alone, job, quiet, record

from pghardening.core import memory

IS_AFFECTED = torch.__version__.startswith(("1.9.", "1.10."))


def test_state():
    assert alone(lambda: record("broadcast_overflow").state).value == ("active" if IS_AFFECTED else "not needed")


@pytest.mark.skipif(not IS_AFFECTED, reason="needs torch 1.9 or 1.10")
@pytest.mark.skipif(memory.available() < 14e9, reason="needs 14 GB of free memory")
def test_over_two_gibibytes_from_an_unpatched_source():
    def body(rank):
        objects = [None, None] if rank else [b"x" * (2**31 + 5), "end"]
        dist.broadcast_object_list(objects, 0)
        return objects[0].count(b"x"), objects[1]

    assert "negative dimension" in job(body, mode="off", timeout=250, deadline=300, grace=0)[1].value
    assert quiet(body, bare=(0,), timeout=250, deadline=300) == [(2**31 + 5, "end")] * 2


def test_a_small_list_is_unchanged():
    def body(rank):
        objects = [None, None] if rank else ["a", 2]
        dist.broadcast_object_list(objects, 0)
        return objects, record("broadcast_overflow").fired

    assert quiet(body) == [(["a", 2], 0)] * 2
