"""Seeded views, dtypes and collectives on real ranks, against a reference worked out in one process."""

import random

import pytest
import torch
import torch.distributed as dist
from jobs import needs_gpu, repaired

from pghardening.core.upstream import torch_release

WORLD = 3
CALLS = ["all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter", "all_to_all_single", "send"]
CALLS += ["all_gather_into_tensor", "reduce_scatter_tensor"] if torch_release() >= (2, 4) else []
CALLS += ["reduce_scatter", "all_to_all"] if torch_release() >= (2, 13) else []
TAKE_EMPTY = ["all_reduce", "broadcast", "send", *(["all_gather"] if torch_release() >= (2, 4) else [])]
SUMMED = [torch.float32, torch.float64, torch.int64, torch.float16]
MOVED = [*SUMMED, torch.int16, torch.bfloat16, torch.bool, torch.complex64, torch.uint8]


class Drawn:
    """A random view of a buffer of its own, with a twin in which to work out what should happen."""

    def __init__(self, draw, shape, dtype, device, contents):
        order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.5 else list(range(len(shape)))
        is_sliced = draw.random() < 0.6
        cuts = [(draw.randrange(2), draw.choice([1, 1, 2, 3])) if is_sliced else (0, 1) for _ in shape]
        sizes = [start + shape[axis] * step for axis, (start, step) in zip(order, cuts)]
        self.buffer, self.twin = (torch.ones(sizes).to(device, dtype) for _ in range(2))
        index = tuple(slice(start, None, step) for start, step in cuts)
        back = [order.index(axis) for axis in range(len(shape))]
        self.view, self.expected = (each[index].permute(back) for each in (self.buffer, self.twin))
        self.view.copy_(contents)
        self.expected.copy_(contents)


def one_case(seed, rank, device):
    draw = random.Random(seed)  # the same on every rank, as the layouts then are
    name, root, finish = draw.choice(CALLS), draw.randrange(WORLD), draw.choice(["sync", "wait", "future"])
    shape = [draw.choice([1, 2, 2, 3, 4, 0] if seed % 5 == 0 else [1, 2, 3]) for _ in range(draw.randint(1, 4))]
    dtype, whole, ranks = (
        draw.choice(SUMMED if "reduce" in name else MOVED),
        [WORLD * shape[0], *shape[1:]],
        range(WORLD),
    )
    drawn = []

    def data(owner, part=0):
        return torch.randint(0, 9, shape, generator=torch.Generator().manual_seed(seed * 100 + owner * 10 + part)).to(
            dtype
        )

    def tensor(contents, becomes=None, size=shape):
        drawn.append(Drawn(draw, size, dtype, device, torch.zeros(size) if contents is None else contents))
        if becomes is not None:
            drawn[-1].expected.copy_(becomes)
        return drawn[-1].view

    mine, is_root, everyone = data(rank), rank == root, [data(each) for each in ranks]
    parts, for_me = [data(rank, each) for each in ranks], [data(each, rank) for each in ranks]
    if name in ("all_reduce", "reduce"):
        arguments = [tensor(mine, sum(everyone)), *([root] if name == "reduce" else [])]
    elif name == "broadcast":
        arguments = [tensor(mine, data(root)), root]
    elif name == "all_gather":
        arguments = [[tensor(None, each) for each in everyone], tensor(mine)]
    elif name == "gather":
        outputs = [tensor(None, each if is_root else None) for each in everyone]
        arguments = [tensor(mine), outputs if is_root else None, root]
    elif name == "scatter":
        inputs = [tensor(each) for each in parts]
        arguments = [tensor(None, data(root, rank)), inputs if is_root else None, root]
    elif name == "all_to_all_single":
        arguments = [tensor(None, torch.cat(for_me), whole), tensor(torch.cat(parts), size=whole)]
    elif name == "all_to_all":
        arguments = [[tensor(None, each) for each in for_me], [tensor(each) for each in parts]]
    elif name == "reduce_scatter":
        arguments = [tensor(None, sum(for_me)), [tensor(each) for each in parts]]
    elif name == "all_gather_into_tensor":
        gathered = draw.choice([torch.cat, torch.stack])(everyone)
        arguments = [tensor(None, gathered, list(gathered.shape)), tensor(mine)]
    elif name == "reduce_scatter_tensor":
        joined = draw.choice([torch.cat, torch.stack])(parts)
        arguments = [tensor(None, sum(for_me)), tensor(joined, size=list(joined.shape))]
    if (0 in shape and name not in TAKE_EMPTY) or (name, device) == ("send", "cuda"):
        return None

    if name == "send":
        sending = dist.isend(tensor(mine), (rank + 1) % WORLD)
        receive = dist.recv if finish == "sync" else lambda *args: dist.irecv(*args).wait()
        receive(tensor(None, data((rank - 1) % WORLD)), (rank - 1) % WORLD)
        sending.wait()
    else:
        work = getattr(dist, name)(*arguments, async_op=finish != "sync")
        if work:
            (work.get_future() if finish == "future" and "reduce_scatter" not in name else work).wait()
    if name == "reduce" and not is_root:  # Gloo uses its tensor as scratch space
        drawn[0].expected.copy_(drawn[0].view)
    is_right = all(each.buffer.tolist() == each.twin.tolist() for each in drawn)
    return None if is_right else (seed, name, dtype, finish, [(each.view.shape, each.view.stride()) for each in drawn])


@pytest.mark.parametrize("first_seed", [0, 1000])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_each_call_matches_the_reference_and_touches_nothing_else(device, first_seed):
    def body(rank):
        return list(filter(None, (one_case(seed, rank, device) for seed in range(first_seed, first_seed + 400))))

    assert (
        repaired("strided_views", body, world=WORLD, deadline=120, gpu="gloo" if device == "cuda" else None)
        == [[]] * WORLD
    )
