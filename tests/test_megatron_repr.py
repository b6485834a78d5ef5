import pytest
import torch.distributed as dist
from jobs import job, quiet

Collection = pytest.importorskip("megatron.core.process_groups_config").ProcessGroupCollection


def printed(**fields):
    return repr(Collection(**fields))[len("ProcessGroupCollection") :]


def test_unpatched_a_tuple_raises():
    assert "has no attribute 'size'" in job(lambda rank: printed(hcp=(dist.group.WORLD,)), mode="off")[0].value


def test_every_kind_of_field_prints():
    def body(rank):
        first, world = dist.new_group([0]), dist.group.WORLD
        return [
            printed(hcp=[first, world]),
            printed(hcp=(world, None)),
            printed(hcp=[]),
            printed(pp=first, tp="x"),
        ]

    assert quiet(body) == [
        ["(hcp([1, 2]))", "(hcp([2, None]))", "(hcp([]))", "(tp(str), pp(1))"],
        ["(hcp([not a member, 2]))", "(hcp([2, None]))", "(hcp([]))", "(tp(str), pp(not a member))"],
    ]


def test_what_upstream_prints_is_unchanged():
    def body(rank):
        return printed(), printed(tp=dist.group.WORLD, pp=None)

    assert quiet(body) == quiet(body, mode="off")
