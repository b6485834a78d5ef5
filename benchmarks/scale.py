"""The real protocol with many simulated ranks, against a real TCPStore on loopback; and a million real calls.

A simulated rank is a thread with its own two connections, inbox and ledger. Only its snapshot is made up.
"""

import gc
import multiprocessing
import resource
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch
import torch.distributed as dist
from harness import on_ranks, show, switch

from pghardening import HardeningError
from pghardening.core.upstream import torch_release
from pghardening.patches.ranks import hang_report, rank_agreement
from pghardening.peers import budget, launches, session
from pghardening.peers.agreement import Agreement
from pghardening.peers.board import StoreDown
from pghardening.peers.hangs import Hangs
from pghardening.peers.ledger import Channel, Ledger, Signature
from pghardening.peers.post import Post
from pghardening.peers.wire import WireBoard
from pghardening.testbed.ranks import run_ranks

PER_HOST = 16


class Rank:
    patch, compares = rank_agreement.PATCH, True  # as in a Session

    def __init__(self, rank, world, port):
        self.post = Post(WireBoard(f"simulated{world}/", ("127.0.0.1", port), torch_release()), rank, world)
        ledger, self.channel = Ledger(world), Channel("world", "the default group", range(world), "gloo")
        self.channel.counter = lambda: self.channel.count
        ledger.channels["world"] = self.channel
        self.agreement = Agreement(rank_agreement.PATCH, self.post, ledger)
        self.hangs = Hangs(hang_report.PATCH, self.post, self.snapshot)
        self.wait = {"channel": "world", "position": 211, "call": "all_reduce", "label": "of the default group"}
        self.wait.update(text="float32[32] op=SUM", site="train.py:88", note="", members=[[0, world, 1]])
        self.is_absent = rank % 100 == 7
        self.post.publish({})
        self.post.watcher = threading.Thread(target=self.watch, daemon=True)
        self.post.watcher.start()

    def watch(self):
        with suppress(StoreDown):
            while not self.post.board.closed.is_set():
                self.post.serve(60)

    def snapshot(self):
        stack = ["train.py:80 in main", f"data.py:{12 + self.post.rank % 3} in load_the_data"]
        return {
            "waits": [] if self.is_absent else [self.wait],
            "positions": {"world": 211},
            "stack": stack,
            "notes": [],
        }

    def time_out(self):
        return None if self.is_absent else "\n".join(self.hangs.explain(self.wait, is_lost_connection=False))

    def all_reduce(self, size):
        facts = {
            "call": "all_reduce",
            "family": "all_reduce",
            "op": "SUM",
            "bytes": 4 * size,
            "text": f"float32[{size}]",
        }
        signature = Signature(size, lambda _: facts, False)
        try:
            return launches.numbered(self, self.channel, signature)(lambda: None, (), {})
        except HardeningError as error:
            return str(error)


PHASES = {
    "a hang report": Rank.time_out,
    "a new call": lambda rank: rank.all_reduce(32),
    "its repeat": lambda rank: rank.all_reduce(32),
    "a steady call": lambda rank: rank.all_reduce(32),
    "one odd rank": lambda rank: rank.all_reduce(17 if rank.post.rank == 3 else 32),
}


def host(world, port, barrier, number, folder):
    """Some of the ranks. In one process, all of them would queue for one interpreter lock."""
    gc.disable()  # it would copy the whole forked heap
    ranks, results = [Rank(rank, world, port) for rank in range(number * PER_HOST, (number + 1) * PER_HOST)], {}
    with ThreadPoolExecutor(PER_HOST) as pool:
        for name, act in PHASES.items():
            before = sum(each.post.board.requests for each in ranks)
            barrier.wait()
            start, said = time.monotonic(), set(pool.map(act, ranks))
            end = time.monotonic()
            barrier.wait()
            results[name] = start, end, sum(each.post.board.requests for each in ranks) - before, said
            barrier.wait()
    return results


def simulate(world, port):
    barrier = multiprocessing.get_context("fork").Barrier(world // PER_HOST)
    outcomes = run_ranks(partial(host, world, port, barrier), world // PER_HOST, 120)
    failures = {(each.ending, each.value, each.log) for each in outcomes if each.ending != "returned"}
    assert not failures, failures
    print(f"{world} simulated ranks")
    messages = []
    for name in PHASES:
        starts, ends, requests, said = zip(*(outcome.value[name] for outcome in outcomes))
        show(
            f"{name}: until every rank has its answer", max(ends) - min(starts), 5 if "hang" in name else None, unit="s"
        )
        show(f"{name}: requests a rank", sum(requests) / world, unit="")
        messages += set().union(*said) - {None}
    assert len(messages) == 2, messages  # one report and one verdict, the same everywhere
    return "\n".join(messages)


def a_million_calls(rank):
    switch("on")
    tensor, store, samples = torch.zeros(1), dist.distributed_c10d._get_default_store(), []
    done = dist.all_reduce(tensor, async_op=True)
    done.wait()
    channel = next(each for each in session.current.ledger.channels.values() if each.counter)
    # Without the transport, or this would take ten minutes.
    channel.counter, dist.ProcessGroup.allreduce = lambda: channel.count, lambda *args: done
    for calls in (10_000, 1_000_000):
        for _ in range(calls):
            dist.all_reduce(tensor)
        gc.collect()
        samples.append(
            (sys.getallocatedblocks(), store.num_keys(), session.current.post.board.requests, time.monotonic())
        )
    switch("off")
    return [after - before for before, after in zip(*samples)]


def main():
    blocks, keys, requests, seconds = on_ranks(a_million_calls)[0]
    print("A million calls")
    show("more memory blocks", blocks, unit="")
    show("more store keys", keys, unit="")
    show("requests in ten seconds", 10 * requests / seconds, 1, unit="")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # The server looks up each client's name. On its own dual-stack socket that would be a DNS query.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    server = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    rank_agreement.PATCH.mode = hang_report.PATCH.mode = "on"
    budget.OTHERS.spend = lambda seconds: None  # each real rank has its own
    for world in (64, 256, 1024):
        messages = simulate(world, server.port)
    print(messages)


if __name__ == "__main__":
    main()
