"""The cost of tensor calls and of a DDP step, against stock and TORCH_DISTRIBUTED_DEBUG=DETAIL."""

import itertools
import statistics
import sys
import time
from collections import deque
from functools import partial
from threading import get_ident

import torch
import torch.distributed as dist
from harness import PEER_PATCHES, SECONDS, against_stock, on_ranks, show, switch


def all_reduce(elements, rank, group=None):
    tensor = torch.zeros(elements)
    return (lambda: dist.all_reduce(tensor, group=group)) if group else lambda: dist.all_reduce(tensor)


def changing_splits(width, rank, group=None, exchange=None):
    """Each rank sends each 1 to 73 rows of `width` floats."""
    source, target, numbers = torch.zeros(256, width), torch.zeros(256, width), itertools.count()

    def step():
        number = next(numbers)
        sizes = [[1 + number % 61, 1 + number % 67], [1 + number % 71, 1 + number % 73]]
        sent, expected = sizes[rank], [sizes[0][rank], sizes[1][rank]]
        call = exchange or dist.all_to_all_single
        call(target[: sum(expected)], source[: sum(sent)], expected, sent, group=group)

    return step


def bare_checks(width, rank):
    """The least that a Python wrapper does to check and record this one call: no wrapt, look-up or store."""
    stock, row, row_bytes, history, busy = dist.all_to_all_single, (width,), 4 * width, deque(maxlen=64), {}
    counter = dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group

    def exchange(target, source, expected, sent, group):
        rows, room, sizes = source.shape, target.shape, sent + expected
        assert type(source) is type(target) is torch.Tensor and source.dtype is target.dtype is torch.float32
        assert source.is_cpu and target.is_cpu and source.is_contiguous() and target.is_contiguous()
        assert rows[1:] == row == room[1:] and len(sent) == 2 == len(expected) and min(sizes) >= 0
        assert sum(sent) == rows[0] and sum(expected) == room[0] and sent[rank] == expected[rank]
        assert not -room[0] * row_bytes < target.data_ptr() - source.data_ptr() < rows[0] * row_bytes
        thread = get_ident()
        busy[thread] = entry = counter(), sizes
        history.append(entry)
        stock(target, source, expected, sent, group=group)
        del busy[thread]

    return exchange


def after_an_async_call(rank, group=None):
    """From then on Work.wait is wrapped."""
    dist.barrier(async_op=True).wait()
    return all_reduce(1, rank, group)


def ddp_step(rank, group=None):
    layers = [torch.nn.Linear(128, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
    optimizer, inputs = torch.optim.SGD(model.parameters(), 0.01), torch.randn(32, 128)

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def compare(make_step, mode, without, calls, with_detail, rank):
    others = {}
    if with_detail:
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        group = dist.new_group()
        dist.set_debug_level(dist.DebugLevel.OFF)
        others["DETAIL"] = make_step(rank, group), -(-calls // 10)  # it is slow
    if getattr(make_step, "func", None) is changing_splits:
        others["bare checks"] = make_step(rank, exchange=bare_checks(*make_step.args, rank)), calls
    switch(mode, without=without)
    return against_stock(make_step(rank), SECONDS, calls, others)


def added_time(rank):
    """Microseconds that the checks add, with the transport taken out: its noise is 100 times larger."""
    done = dist.all_reduce(torch.zeros(1), async_op=True)
    done.wait()
    for method in ("allreduce", "broadcast", "allgather", "alltoall_base", "all_to_all_single"):
        setattr(dist.ProcessGroup, method, lambda *args: done)
    switch("on", without=PEER_PATCHES)
    tensor, outputs = torch.zeros(1), [torch.zeros(1), torch.zeros(1)]
    source, target = torch.zeros(2), torch.zeros(2)
    steps = {
        "all_reduce": lambda: dist.all_reduce(tensor),
        "broadcast": lambda: dist.broadcast(tensor, 0),
        "all_to_all_single with splits": lambda: dist.all_to_all_single(target, source, [1, 1], [1, 1]),
        "all_gather into 2 tensors": lambda: dist.all_gather(outputs, tensor),
    }
    timed = {name: against_stock(step, 2, 200, together=False) for name, step in steps.items() if rank == 0}
    return {name: (ratios["pghardening"] - 1) * seconds * 1e6 for name, (seconds, ratios) in timed.items()}


def long_lists(rank):
    """Microseconds a tensor for the overlap check, on the layout that it finds hardest: interleaved columns."""
    switch("on", only=["overlap"])
    dist.ProcessGroup.allgather = lambda *args: None
    costs = {}
    for count in (128, 1024):
        outputs, samples = list(torch.zeros(4, count).unbind(1)), []
        for _ in range(30):
            start = time.perf_counter()
            dist.all_gather(outputs, torch.zeros(4))
            samples.append(time.perf_counter() - start)
        costs[count] = statistics.median(samples) / count * 1e6
    return costs


def main(words):
    tiny = partial(all_reduce, 1)
    for title, make_step, mode, without, calls, limit in [
        ("4-byte all_reduce, one-rank checks", tiny, "on", PEER_PATCHES, 200, 1.05),
        ("4-byte all_reduce, everything", tiny, "on", (), 200, 1.10),
        ("4-byte all_reduce, everything, in a job with async calls", after_an_async_call, "on", (), 200, 1.10),
        ("4-byte all_reduce, strict", tiny, "strict", (), 200, 2.5),
        ("4 MB all_reduce", partial(all_reduce, 1 << 20), "on", (), 10, 1.02),
        ("all_to_all_single, splits never repeat, 4 KB rows", partial(changing_splits, 1024), "on", (), 200, 1.15),
        ("all_to_all_single, splits never repeat, 4-byte rows", partial(changing_splits, 1), "on", (), 200, 1.15),
        ("small DDP step", ddp_step, "on", (), 4, 1.02),
    ]:
        if all(word in title for word in words):
            with_detail = mode == "on" and not without and make_step is not ddp_step  # which DETAIL crashes
            seconds, ratios = on_ranks(partial(compare, make_step, mode, without, calls, with_detail))[0]
            print(f"{title}: stock takes {seconds * 1e6:.0f} us")
            for name, ratio in ratios.items():
                show(name, ratio, limit if name == "pghardening" else None)
    if all(word in "added time" for word in words):
        print("Added time of the one-rank checks")
        for name, added in on_ranks(added_time)[0].items():
            show(name, added, 5, unit="us")
        for count, cost in on_ranks(long_lists)[0].items():
            show(f"a whole all_gather into {count} columns, for each", cost, unit="us")


if __name__ == "__main__":
    main(sys.argv[1:])
