"""What ranks tell each other of their calls."""

from __future__ import annotations

from dataclasses import dataclass, field

from .encoding import record

# The stages of a call. It is held while the gate compares it, and launching until torch has accepted it.
HELD = "held"
LAUNCHING = "launching"
LAUNCHED = "launched"


@record
@dataclass(frozen=True)
class Module:
    """The sharded module that a call is for."""

    name: str
    number: int  # in the order in which this rank has sharded them over that group
    turn: int | None = None  # its place in the last forward pass, if it ran there
    is_in_backward: bool = False


@record
@dataclass
class Description:
    """The metadata of one call. A field is None if the call has no such property, or this rank can't see it."""

    call: str
    family: str  # calls of one family can be each other's counterpart
    text: str = ""
    is_reduction: bool = False
    op: str | None = None
    root: int | None = None
    sends: bool = False
    dtype: str | None = None
    sparse: bool | None = None
    bytes: int | None = None
    parts: int | None = None  # a checksum of the tensors' sizes, if the call has several
    order: list[int] | None = None  # the order of the dimensions in memory; empty for the usual order
    shape: list[int] | None = None
    objects: int | None = None
    width: int = 0  # bytes per element of an all-to-all
    members: list[list[int]] = field(default_factory=list)  # a new group's ranks, packed by `text.runs`
    label: str | None = None  # what a patch says the call is for
    label_fix: str = ""  # that patch's advice for a mismatch
    module: Module | None = None


@record
@dataclass
class CallRecord:
    """The call that one rank has at one position of a channel."""

    rank: int
    position: int
    offset: int
    attempt: int  # how many earlier calls torch has rejected at this position
    stage: str
    site: str
    what: Description
    key: int  # a checksum of what must be equal on all ranks
    note: str = ""
    trail: int = 0  # a checksum. The trail itself is asked of only one rank for each value.
    # For an all-to-all: the elements that it sends to each member, and expects from each. Empty if not known.
    sent: list[int] = field(default_factory=list)
    expected: list[int] = field(default_factory=list)
    is_provisional: bool = False  # set in the gate's slot while the rank asks whether a peer has launched already


@record
@dataclass
class NotCompared:
    """The reply, instead of a CallRecord, of a rank that does not compare the channel."""


@record
@dataclass
class Excerpt:
    """The checksums of some consecutive calls of a channel, or postings of a fact."""

    start: int
    keys: list[int]
    balances: list[int] = field(default_factory=list)  # after each call
    digest: int = 0  # the channel's, after the last call

    @property
    def stop(self) -> int:
        return self.start + len(self.keys)

    def key_at(self, position: int) -> int:
        return self.keys[position - self.start]


@record
@dataclass
class LastCalls:
    """The latest calls of each channel, which a departing rank leaves in the store for neighbours that are behind."""

    excerpts: dict[str, Excerpt]
    records: dict[str, list[CallRecord]]


RECENT_CALLS = "recent calls"  # the topic of a question whose subject says how many


@record
@dataclass
class RecentCall:
    channel: str
    position: int
    name: str
    title: str
    arguments: str
    site: str
    step: int
    time: float  # of its launch, in seconds since 1970 by the rank's own clock
