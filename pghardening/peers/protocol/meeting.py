"""The *meeting* at start-up settles which run the ranks are in, and whether its store was used before.

A *run* is the life of one default group, and its *turn* is its place among the runs on one store. The ranks count
themselves in through the job's own store object, whose prefix keeps jobs on one server apart. They read with `add`
alone, because before torch 2.4 its other reads can corrupt Python's memory.
"""

from __future__ import annotations

from ...core.limits import LIMITS
from ..records.status import Process
from .actions import Clocked, Procedure, Sleep, StoreDown, add, delete
from .agreement import NO_BALLOT, Agreement, Ballot
from .roll import RollCall

# The low bits of a run's number
_IS_RESTART = 1
_IS_SUCCESSOR = 2
# The decisions on a used store
_ALL = 1
_NOT_ALL = 2
_COUNTERS = "arrived", "number", "waiting", "ready", "decider", "decision"


class Meeting(Clocked):
    """One rank's part in the meeting. `nonce` is random; `can_wait` promises a `wait_for_all` on a used store."""

    def __init__(
        self, rank: int, process: Process, nonce: int, can_wait: bool = False, ballot: Ballot = NO_BALLOT
    ) -> None:
        self.rank = rank
        self.process = process
        self.agreement = Agreement(ballot, process.world, self.count, self._final_count, self)
        self.roll_call = RollCall(rank, process, f"{nonce:x}")
        self.number = 0  # the run's number, which is random so that no other run has it
        self.is_complete = False  # every rank has reached the store, and so has its connection
        self._turn = 0
        self._nonce = nonce
        self._can_wait = can_wait

    @property
    def run(self) -> str:
        return f"{self.number:x}"

    @property
    def is_restart(self) -> bool:
        """Whether a whole job of ranks that can wait has connected through this store before."""
        return bool(self.number & _IS_RESTART)

    def _key(self, name: str, turn: int | None = None) -> str:
        if turn is None:
            return f"world{self.process.world}/{name}"
        return f"world{self.process.world}/{turn}/{name}"

    def count(self, name: str, amount: int = 0) -> Procedure[int]:
        """Adds to one of the run's counters, and returns its value."""
        (total,) = yield [add(self._key(name, self._turn), amount)]
        return int(total)

    def _final_count(self, name: str) -> Procedure[int]:
        """Reads a counter that no rank adds to any more. Reading makes its key, so one at zero is deleted again."""
        total = yield from self.count(name)
        if not total:
            yield [delete(self._key(name, self._turn))]
        return total

    def _have_all(self, counter: str) -> Procedure[bool]:
        return (yield from self.count(counter)) >= self.process.world

    def join(self, left: int = 0) -> Procedure[None]:
        """Joins the latest run, or a new one if this rank has been in the latest already.

        `left` is the number of the last run that this very process was in.
        """
        own_turn = self._key(f"rank{self.rank}")
        latest, own = yield [add(self._key("latest"), 0), add(own_turn, 0)]
        self._turn = max(latest, own + 1)
        yield [add(own_turn, self._turn - own), add(self._key("waiting", self._turn), self._can_wait)]
        yield from self.agreement.object()
        arrived = yield from self.count("arrived", 1)
        if arrived == 1:
            yield from self._found_the_run(left, latest)
        self.is_complete = arrived >= self.process.world
        self.number = 0
        deadline = self.now + LIMITS.founding
        while True:
            self.number = yield from self.count("number")
            if self.number:
                return
            if self.now > deadline:
                raise StoreDown("the first rank to join did not finish")
            yield Sleep(0.005)

    def _found_the_run(self, left: int, latest: int) -> Procedure[None]:
        before = self._turn - 1
        keys = self._key("number", before), self._key("waiting", before), "used", "given up"
        last_number, last_waiting, is_used, has_given_up = yield [add(key, 0) for key in keys]
        number = 4 * (self._nonce + 1)
        is_successor = left != 0 and left == last_number
        if is_successor:
            number |= _IS_SUCCESSOR
        have_all_been_here = is_used or (is_successor and last_waiting >= self.process.world)
        if have_all_been_here and not has_given_up:
            number |= _IS_RESTART
        yield [add(self._key("number", self._turn), number), add(self._key("latest"), self._turn - latest)]
        if before > 2:
            yield [delete(self._key(name, before - 2)) for name in (*_COUNTERS, *self.agreement.counters)]

    def _follow(self) -> Procedure[bool]:
        """Joins a later run if a new process has founded one, which shows that ours is dead. Returns whether it did.

        If a rank died before joining, its replacement finds its place in the dead run free, and joins it unawares.
        """
        (latest,) = yield [add(self._key("latest"), 0)]
        if latest <= self._turn:
            return False
        (next_number,) = yield [add(self._key("number", self._turn + 1), 0)]
        if next_number & _IS_SUCCESSOR:
            return False
        yield from self.join()
        return True

    def confirm(self, has_met_all: bool) -> Procedure[bool]:
        """Checks the run once the backend has connected this rank to some or all peers. Returns whether it changed."""
        has_moved = yield from self._follow()
        have_all_arrived = yield from self._have_all("arrived")  # Gloo also connects ranks of unequal world sizes
        self.roll_call.note_attendance(have_all_arrived)
        self.is_complete = has_met_all or have_all_arrived
        if (yield from self._have_all("waiting")):
            yield [add("used", 1)]
        yield from self.agreement.settle_if_known(have_all_arrived, has_met_all)
        return has_moved

    def wait_for_all(self, seconds: float) -> Procedure[bool]:
        """Waits on a used store, and returns whether every rank has come. All ranks get the same answer.

        Arrivals alone don't decide: each rank must then say that it is ready, which only a live rank can do.
        """
        world = self.process.world
        deadline = self.now + seconds
        is_ready = False
        while self.is_restart and self.now < deadline + LIMITS.store:
            decision = yield from self.count("decision")
            if decision:
                return decision == _ALL
            if (yield from self._follow()):
                is_ready = False
            if not is_ready and (yield from self._have_all("waiting")):
                is_ready = True
                yield from self.count("ready", 1)
            are_all_ready = yield from self._have_all("ready")
            if (are_all_ready or self.now > deadline) and (yield from self.count("decider", 1)) == 1:
                yield [add("given up", not are_all_ready)]  # so that a job with an unpatched newcomer waits only once
                yield from self.count("decision", _ALL if are_all_ready else _NOT_ALL)
            else:
                yield Sleep(max(0.005, world / 2000))  # the store's own wait logs a warning when it ends
        return False

    def ended(self, is_complete: bool) -> None:
        """init_process_group has returned."""
        self.roll_call.note_the_end_of_the_start()
        self.is_complete |= is_complete
