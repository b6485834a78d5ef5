"""Runs the real protocol on simulated ranks, with a virtual clock, a model of the store and a model of the backend."""

import heapq
import itertools
import random
from collections import Counter

from pghardening.ranks.protocol import audit, gate, hangs, life
from pghardening.ranks.protocol.actions import AwaitKey, Log, Observe, Sleep, StoreDown
from pghardening.ranks.protocol.channel import COLLECTIVES, Channel, Entry, Signature
from pghardening.ranks.protocol.node import Node

STORE_SECONDS = 1 / 50_000  # for one request, or ten keys of a read_many


def all_reduce(size, op="SUM"):
    facts = {"call": "all_reduce", "family": "all_reduce", "dtype": "float32", "bytes": 4 * size}
    return {**facts, "op": op, "known_op": op, "text": f"float32[{size}] op={op}"}


def all_to_all(sent, expected):
    facts = {"call": "all_to_all", "family": "all_to_all", "dtype": "float32", "width": 4, "bytes": 4 * sum(sent)}
    return {**facts, "sent": sent, "expected": expected, "text": f"{sent} {expected}"}


class Rank:
    def __init__(self, job, rank, is_patched):
        self.node = Node(job.run, rank, job.world, job.mode)
        self.node.about = {"host": f"host{rank // 8}"}
        self.stalls, self.is_patched, self.is_alive = hangs.Stalls(self.node), is_patched, True
        self.ending, self.error = None, None
        for name, members in job.groups_of(rank).items():
            self.node.channels[name] = Channel(name, COLLECTIVES, f"group {name}", members, rank, job.backend)


class Job:
    """`program(rank)` yields (group, facts) for a call, and a number for seconds of other work."""

    def __init__(
        self, world, backend, seed=0, mode="on", bare=(), groups_of=None, latency=0.0005, loss=0.0, store=None
    ):
        self.world, self.backend, self.mode, self.latency, self.loss = world, backend, mode, latency, loss
        self.draw, self.run = random.Random(seed), f"{seed:x}"
        self.groups_of = groups_of or (lambda rank: {"world": range(world)})
        self.store = {} if store is None else store
        self.now = self._store_is_free_at = 0.0
        self.requests = Counter()  # by whole second
        self.logs, self.aborts, self.waited = [], [], 0  # `waited` counts the requests of the ranks' own threads
        self._events, self._order, self._waiters, self._launched = [], itertools.count(), {}, {}
        self.ranks = [Rank(self, rank, rank not in bare) for rank in range(world)]

    def start(self, program):
        for rank in self.ranks:
            self._schedule(self.draw.uniform(0, 0.01), self._step, rank, self._main(rank, program), None)
        return self

    def advance(self, seconds, until=lambda: False):
        deadline = self.now + seconds
        while self._events and self._events[0][0] <= deadline and not until():
            self.now, _, act, arguments = heapq.heappop(self._events)
            act(*arguments)
        return self

    def errors(self):
        return [rank.error for rank in self.ranks if rank.error]

    def _schedule(self, delay, act, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), act, arguments))

    def _delay(self):
        """Mostly short, with a long tail, so that ranks overtake each other."""
        return self.latency * self.draw.choice([0.5, 1, 1, 2, 6]) * self.draw.random()

    def _step(self, rank, procedure, result):
        if not rank.is_alive:
            return
        rank.node.now = self.now
        try:
            action = procedure.throw(result) if isinstance(result, StoreDown) else procedure.send(result)
        except StopIteration:
            return
        if isinstance(action, Sleep):
            self._schedule(action.seconds, self._step, rank, procedure, None)
        elif isinstance(action, Observe):
            place = "train.py:7 in step"
            self._schedule(0, self._step, rank, procedure, {"stack": [place], "place": place, "notes": []})
        elif isinstance(action, Log):
            self.logs.append((self.now, rank.node.rank, action.finding))
            self._schedule(0, self._step, rank, procedure, None)
        else:
            self._schedule(self._delay(), self._serve, rank, procedure, action)

    def _serve(self, rank, procedure, action):
        requests = [action] if isinstance(action, AwaitKey) else action
        keys = sum(len(each.arguments) for each in requests if getattr(each, "name", "") == "read_many")
        self._store_is_free_at = max(self.now, self._store_is_free_at) + STORE_SECONDS * (len(requests) + keys / 10)
        self.requests[int(self._store_is_free_at)] += len(requests)
        is_lost = self.draw.random() < self.loss
        if isinstance(action, AwaitKey):
            if f"{self.run}/{action.key}" not in self.store and not is_lost:
                self._waiters[f"{self.run}/{action.key}"] = rank, procedure
                return
            answers = None
        else:  # a connection may break before the store has acted, or after
            answers = [self._answer(*each) for each in requests] if not is_lost or self.draw.random() < 0.5 else None
            answers = StoreDown("lost") if is_lost else answers
        self._schedule(self._store_is_free_at - self.now + self._delay(), self._step, rank, procedure, answers)

    def _answer(self, name, key, arguments):
        key = f"{self.run}/{key}"
        if name == "read_many":
            return [self.store[f"{self.run}/{each}"] for each in arguments]
        if name == "delete":
            self.store.pop(key, None)
        elif name == "put" or (name == "swap" and self.store.get(key, "") == arguments[0]):
            self.store[key] = arguments[-1]
            if name == "put" and key in self._waiters:
                self._schedule(
                    self._store_is_free_at - self.now + self._delay(), self._step, *self._waiters.pop(key), None
                )
        return self.store.get(key, "")

    def _main(self, rank, program):
        node = rank.node
        if rank.is_patched:
            yield from _attempt(audit.publish(node))
            for procedure in (life.serve(node), life.watch(node, rank.stalls)):
                self._schedule(0, self._step, rank, procedure, None)
        for step in program(node.rank):
            if step == "die":
                rank.is_alive, rank.ending = False, "died"
                return
            if isinstance(step, tuple):
                yield from self._call(rank, *step)
            else:
                yield Sleep(step)
            if rank.error:
                break
        if rank.is_patched:
            yield from _attempt(life.leave(node, rank.stalls, "has exited", not rank.error))
        rank.error = rank.error or next((each for each in node.due if each["is_error"]), None)
        rank.is_alive, rank.ending = False, "raised" if rank.error else "returned"

    def _call(self, rank, group, facts):
        node = rank.node
        channel = node.channels[group]
        rank.error = next((each for each in node.due if each["is_error"]), None)
        entry = Entry(channel, Signature(facts, channel.index), "train.py:7", self.now)
        if rank.error:
            return
        if not rank.is_patched:
            channel.append(entry)
        elif gate.hold(node, entry):
            self.waited += 1
            rank.error = yield from _attempt(gate.ask(node, entry, is_async=False))
            if rank.error:
                channel.held = None
                return
            gate.release(node, entry)
        entry.state = "launched"
        if self.backend == "gloo":
            yield from self._wait(rank, entry)

    def _wait(self, rank, entry):
        """Gloo's part: it aborts on a mismatch, and a call ends once all have made it, or fails when one has gone."""
        channel, node = entry.channel, rank.node
        calls = self._launched.setdefault((channel.name, entry.position), {})
        calls[channel.index] = facts = entry.signature.facts
        for index, other in calls.items():
            pairs = [(facts, channel.index, other, index), (other, index, facts, channel.index)]
            if "sent" in facts and "sent" in other:
                is_wrong = any(one["sent"][j] != two["expected"][i] for one, i, two, j in pairs)
            else:
                is_wrong = facts != other
            self.aborts += [entry.position] * (is_wrong and not self.ranks[channel.members[index]].ending)
        node.blocked[0], pause = (entry, self.now), self.latency
        while len(calls) < len(channel.members) and not rank.error:
            yield Sleep(pause)
            pause = min(2 * pause, 1)
            if any(index not in calls and self.ranks[each].ending for index, each in enumerate(channel.members)):
                node.failed_at = self.now
                rank.error = node.verdicts[-1] if node.verdicts else {"lines": ["connection closed"]}
                if rank.is_patched and not node.verdicts:
                    rank.error = yield from hangs.explain(node, entry, "lost a connection")
        del node.blocked[0]


def _attempt(procedure):
    try:
        return (yield from procedure)
    except StoreDown:
        return None
