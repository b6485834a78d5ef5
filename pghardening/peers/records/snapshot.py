"""A *snapshot* is all that is known of one rank at one moment. The analysis of a hang reads nothing else."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...core.finding import Finding
from .encoding import record
from .status import Status
from .trails import Trail

# The fate of a rank whose snapshot was asked for. The last three are seen by another process of its host.
ANSWERED = "answered"
UNSEEN = "unseen"
ALIVE = "alive"
STOPPED = "stopped"
DEAD = "dead"

# How a wait has failed
LOST = "lost a connection"
TIMED_OUT = "timed out"
ABORTED = "was aborted"


@record
@dataclass
class Observation:
    """The part of a snapshot that comes from the process, and not from the protocol. peers/observer.py fills it."""

    stack: list[str] = field(default_factory=list)
    place: str = ""
    notes: list[str] = field(default_factory=list)
    absentees: list[str] = field(default_factory=list)  # the lines of the roll call at start-up
    oom_kills: int = 0
    small_shared_memory: str = ""  # in words, if /dev/shm is small
    findings: dict[str, int] = field(default_factory=dict)  # counts, by patch
    metrics: dict[str, float] = field(default_factory=dict)
    is_expected: bool = False  # the job has said that this work may take long
    is_at_work: bool = False  # it or its children compute, and don't just spin in a wait
    is_saving: bool = False  # a checkpoint may be on its way to the disk
    has_just_run_out: bool = False  # its loader has, and it has made no call since
    free_thread: list[str] = field(default_factory=list)  # the stack of one that may yet make a call
    trail: Trail | None = None  # to where it is now, unless that is in a call


@record
@dataclass
class OpenCall:
    """A call that a rank may be waiting for. The peers' positions show whether it really is."""

    channel: str
    position: int | None  # None for a call that can't be counted
    members: list[list[int]]
    title: str
    arguments: str
    site: str
    seconds: float
    is_blocked: bool  # a thread or a stream is waiting in this call
    is_last: bool
    holds_up: bool  # this call blocks everything that the rank launches later
    note: str = ""
    offset: int | None = 0  # as in the status
    is_expected: bool = False
    has_group_worked: bool = True  # an earlier call there has completed, or may have
    is_on_nccl: bool = False
    is_a_message: bool = False
    trail: Trail | None = None  # only for the first few


@record
@dataclass
class Snapshot:
    """For a rank that has not answered, it holds only the last status and the fate."""

    status: Status
    fate: str = ANSWERED
    observed: Observation = field(default_factory=Observation)
    calls: list[OpenCall] = field(default_factory=list)
    idle_seconds: float = 0  # since its working thread's last launch
    is_busy: bool = False  # it keeps launching calls
    has_failed: bool = False  # one of its waits, just now
    why_blind: str = ""  # why the rank can't tell how far its device has come, if it can't
    mismatch: Finding | None = None  # that the rank knows of, and that may have left a call stuck

    @property
    def has_answered(self) -> bool:
        return self.fate == ANSWERED
