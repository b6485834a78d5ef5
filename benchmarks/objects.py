"""Time and peak memory of the object calls, against stock and against broadcasting the same bytes as a tensor."""

import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from harness import SECONDS, against_stock, flip, on_ranks, show, switch

MB = 1_000_000


def memory(field):
    line = next(each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith(field))
    return int(line.split()[1]) * 1024


def move(call, payload, rank):
    if call == "broadcast_object_list":
        dist.broadcast_object_list([payload], 0)
    elif call == "all_gather_object":
        dist.all_gather_object([None, None], payload)
    elif call == "send_object_list":
        (dist.recv_object_list if rank else dist.send_object_list)([payload], 1 - rank)
    else:
        dist.broadcast(torch.empty(call, dtype=torch.uint8) if rank else torch.as_tensor(payload), 0)


def large(call, kind, size, rounds, rank):
    """For stock, pghardening and a plain tensor: the median seconds, and the peak in copies of the payload."""
    switch("on")
    idle = memory("VmRSS")
    payload = None if rank else b"x" * size if kind == "bytes" else torch.ones(size, dtype=torch.uint8)
    variants = {"stock": (False, call), "pghardening": (True, call)}
    if kind == "tensor" and call == "broadcast_object_list":
        variants["plain"] = False, size
    samples = {name: [] for name in variants}
    for _ in range(rounds):
        for name, (is_patched, what) in variants.items():
            flip(is_patched)
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            dist.barrier()
            start = time.perf_counter()
            move(what, payload, rank)
            dist.barrier()
            samples[name].append((time.perf_counter() - start, (memory("VmHWM") - idle) / size))
    flip(True)
    return {name: [median(column) for column in zip(*rows)] for name, rows in samples.items()}


def small(call, rank):
    switch("on")
    payload = {"step": 7, "loss": 0.25, "name": "run"}
    return against_stock(lambda: move(call, payload, rank), SECONDS, 50)


def main(words):
    for call in ("broadcast_object_list", "all_gather_object"):
        if all(word in f"small {call}" for word in words):
            seconds, ratios = on_ranks(partial(small, call))[0]
            print(f"{call} of a small dict: stock takes {seconds * 1e6:.0f} us")
            for name, ratio in ratios.items():
                show(name, ratio, 1.15 if name == "pghardening" else None)
    for call, kind, size, rounds in [
        ("broadcast_object_list", "tensor", 200 * MB, 7),
        ("broadcast_object_list", "bytes", 200 * MB, 7),
        ("send_object_list", "tensor", 200 * MB, 5),
        ("all_gather_object", "bytes", 200 * MB, 3),
        ("broadcast_object_list", "bytes", 2000 * MB, 1),
    ]:
        if all(word in f"large {call} {kind} {size // MB}" for word in words):
            results = on_ranks(partial(large, call, kind, size, rounds))
            seconds = {name: sample[0] for name, sample in results[0].items()}
            print(f"{call}, {size // MB} MB, {kind}: stock takes {seconds['stock']:.2f} s")
            for name in list(seconds)[1:]:
                show(f"speed-up, {name}", seconds["stock"] / seconds[name], 1.3, at_least=True)
            for name in seconds:
                show(f"highest peak, {name}", max(each[name][1] for each in results), unit="copies")


if __name__ == "__main__":
    main(sys.argv[1:])
