"""Everything that crosses between ranks, and how it is written into the store."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ...core.finding import Finding

Record = TypeVar("Record")

MISMATCH, HANG, FAILURE = "mismatch", "hang", "failure"  # the topics of the protocol's own findings


# Who and where a rank is


@dataclass
class Process:
    host: str
    pid: int
    world: int
    patches: list[str] = field(default_factory=list)  # that need the session
    pid_space: str = ""  # the same for processes that can see each other


@dataclass
class Score:
    """A number by which a patch ranks a group's members, with what it needs to explain the result."""

    rank: int
    host: str
    value: float
    details: dict[str, Any]


@dataclass
class Standing:
    count: int
    typical: Score
    top: list[Score]


@dataclass
class Progress:
    """On one channel. The lists pair a number of calls with the value after that many."""

    position: int = 0
    offset: int | None = 0  # None once the channel is no longer compared
    digests: list[list[int]] = field(default_factory=list)
    sums: list[list[int]] = field(default_factory=list)  # of the balances of this rank and its descendants
    unreached: int | None = None  # the first call that the host has launched and the device has not come to
    standings: dict[str, Standing] = field(default_factory=dict)  # by topic, of this rank and its descendants


@dataclass
class Status:
    """What each rank keeps up to date in the store."""

    process: Process
    last: str = ""  # its latest call, in words
    channels: dict[str, Progress] = field(default_factory=dict)
    is_leaving: bool = False
    left: str = ""  # how, in words
    gpu: str = ""
    is_compiled: bool = False  # so that it may keep the interpreter lock while it waits for the device


@dataclass
class LatestRun:
    """For a process outside the job."""

    name: str
    world: int


# Calls


@dataclass
class Description:
    """Of one call: metadata only. None stands for what the call doesn't have, or this rank can't see."""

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
    parts: int | None = None  # a checksum of the sizes, where there are several
    order: list[int] | None = None  # of the dimensions in memory; empty for the usual one
    shape: list[int] | None = None
    objects: int | None = None
    width: int = 0  # of an all-to-all's elements, of which `sent` and `expected` have a number for each member
    sent: list[int] = field(default_factory=list)
    expected: list[int] = field(default_factory=list)
    members: list[list[int]] = field(default_factory=list)  # of a new group, packed
    label: str | None = None  # what a patch says the call is for, and the fix if it mismatches
    label_fix: str = ""
    values: list[Any] | None = None  # for a series of values, with what its patch needs to explain a difference
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class CallRecord:
    """What one rank has at one position of a channel."""

    rank: int
    position: int
    offset: int
    attempt: int  # how many calls upstream has rejected there
    stage: str
    site: str
    what: Description
    key: int
    note: str = ""
    is_in_call: bool = False
    is_provisional: bool = False  # in a slot, while its rank asks whether a peer has launched already


@dataclass
class NotCompared:
    """In place of a CallRecord."""


@dataclass
class CallLog:
    """A channel's latest calls."""

    start: int
    keys: list[int]
    balances: list[int]
    digest: int  # after the last of them


@dataclass
class LastCalls:
    """By channel, what a rank leaves for neighbours that have not come as far."""

    logs: dict[str, CallLog]
    records: dict[str, list[CallRecord]]


@dataclass
class Note:
    count: int
    value: Any


# Hangs and failures


@dataclass
class Observation:
    """What only the process knows of itself."""

    stack: list[str] = field(default_factory=list)
    place: str = ""
    notes: list[str] = field(default_factory=list)
    absentees: list[str] = field(default_factory=list)  # the lines of the roll call at start-up
    oom_kills: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    fates: dict[str, str] = field(default_factory=dict)  # by rank, of the processes that it was asked about
    is_expected: bool = False  # the job has said that this wait, or this work, may take long


@dataclass
class OpenCall:
    """One that a rank may be waiting for. Its peers' positions will tell."""

    channel: str
    position: int | None
    members: list[list[int]]
    title: str
    details: list[str]
    seconds: float
    is_blocked: bool  # a thread or a stream waits in it
    is_last: bool
    holds_up: bool  # all that the rank launches later


@dataclass
class Snapshot:
    status: Status
    observed: Observation
    calls: list[OpenCall]
    idle_seconds: float
    is_busy: bool = False
    has_failed: bool = False


@dataclass
class Failure:
    finding: Finding
    is_uncaught: bool  # one that is being handled may yet be survived
    positions: dict[str, int] = field(default_factory=dict)
    log: str = ""  # where its rank's standard error goes
    rank: int = -1
    fingerprint: str = ""  # the same for one bug on several ranks


# Inquiries, of which one rank mails the outcome to the others


@dataclass
class Lead:
    rank: int
    number: int


@dataclass
class Outcome:
    topic: str = ""
    leader: int = -1
    heard_at: float = 0.0  # by the receiver's clock
    finding: Finding | None = None


@dataclass
class Verdict(Outcome):
    """On one position of a channel. Without a finding, the ranks that were heard agree there."""

    channel: str = ""
    position: int = -1
    ranks: list[list[int]] = field(default_factory=list)
    is_error: bool = False
    is_stopped: bool = False  # before the launch, on at least one rank
    is_misaligned: bool = False  # the ranks' positions don't stand for the same calls
    ends_audit: bool = False
    log: str = ""  # where the leader's standard error goes
    is_meant: bool = False  # a difference of values, which is no gap in the checks
    is_logged: bool = False  # a warning that can't wait for the job's own thread
    launched: list[CallRecord] = field(default_factory=list)  # one of each call that a rank has launched there


@dataclass
class HangReport(Outcome):
    """Its finding's problem holds the cause and the lines, to follow the words for the call that has waited."""

    covered: list[list[Any]] = field(default_factory=list)  # the calls that it explains, by channel and position
    failure: str = ""
    is_expected: bool = False  # so the ranks look again later


# Questions


@dataclass
class AskRecord:
    channel: str
    position: int


@dataclass
class AskLog:
    channel: str
    start: int
    most: int


@dataclass
class AskToPublish:
    pass


@dataclass
class AskSnapshot:
    silent: dict[str, Process] = field(default_factory=dict)  # by rank: those to look for on this host


@dataclass
class Letter:
    """Around a question or an outcome, and around the reply, which has no `reply_to`."""

    number: int
    body: Any
    reply_to: str = ""


# The start


@dataclass
class Roll:
    name: str
    beat: int = 0
    absentees: Finding | None = None
    is_certain: bool = False  # the ranks contradict each other, and are not just late


_KINDS = {name: kind for name, kind in list(globals().items()) if hasattr(kind, "__dataclass_fields__")}


def _as_json(record: Any) -> dict[str, Any]:
    defaults = type(record)
    given = {name: value for name, value in vars(record).items() if getattr(defaults, name, ...) is not value}
    return {"_": defaults.__name__, **given}


def _from_json(fields: dict[str, Any]) -> Any:
    return _KINDS[fields.pop("_")](**fields) if "_" in fields else fields


def encode(run: str, record: object) -> str:
    return f"{run} {json.dumps(record, default=_as_json, separators=(',', ':'))}"


def decode(run: str, text: str, kind: type[Record]) -> Record | None:
    """None for anything else than such a record of that run."""
    writer, _, rest = text.partition(" ")
    try:
        record = json.loads(rest, object_hook=_from_json) if writer == run else None
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return record if isinstance(record, kind) else None
