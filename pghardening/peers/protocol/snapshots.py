"""Takes this rank's snapshot."""

from __future__ import annotations

from ...core import text
from ...core.limits import LIMITS
from ..records.letters import AskFates, AskSnapshot
from ..records.snapshot import OpenCall, Snapshot
from .actions import LookUp, Observe, Procedure
from .calls import Calls
from .channel import COLLECTIVES, UNNUMBERED
from .device_progress import DeviceProgress
from .entries import Entry
from .failures import Failures
from .mail import Mail
from .member import Member
from .open_waits import OpenWaits, expects_peers
from .publisher import Publisher
from .verdicts import Verdicts

_MOST_CHANNELS = 16  # the most channels whose open calls a snapshot lists
_MOST_TRAILS = 2


class SnapshotTaker:
    def __init__(
        self,
        me: Member,
        mail: Mail,
        calls: Calls,
        device: DeviceProgress,
        waits: OpenWaits,
        publisher: Publisher,
        verdicts: Verdicts,
        failures: Failures,
    ) -> None:
        self._me = me
        self._calls = calls
        self._device = device
        self._waits = waits
        self._publisher = publisher
        self._verdicts = verdicts
        self._failures = failures
        mail.handle(AskSnapshot, lambda question: self.take())
        mail.handle(AskFates, _give_the_fates)

    def take(self, is_brief: bool = False) -> Procedure[Snapshot]:
        """A brief one has no trails and little of the process but its stack, and is cheap enough for a healthy job."""
        me = self._me
        observed = yield Observe(is_brief)
        observed.notes[:0] = self._notes()
        last = self._calls.last_of_the_work
        blocked = self._waits.blocked()
        idle_seconds = me.now - (last.time if last else me.started_at)
        entries = self._open_entries(blocked)
        calls = [self._open_call(entry, blocked) for entry in entries]
        for call, entry in zip([] if is_brief else calls[:_MOST_TRAILS], entries):
            call.trail = entry.trail()
        verdict = self._verdicts.unresolved()
        return Snapshot(
            status=self._publisher.brief_status(),
            observed=observed,
            calls=calls,
            idle_seconds=idle_seconds,
            is_busy=last is not None and idle_seconds < LIMITS.still / 2,
            has_failed=me.now - self._failures.wait_failed_at < me.answer_seconds,
            why_blind=self._why_blind(blocked),
            mismatch=verdict.finding if verdict else None,
        )

    def _open_entries(self, blocked: dict[Entry, float]) -> list[Entry]:
        """Adds each channel's latest started call, since a member that is no neighbour may not have made it."""
        latest = []
        for channel in filter(expects_peers, self._calls.channels.values()):
            started = self._device.unreached.get(channel, channel.position)
            if started - 1 in channel.log.entries:
                latest.append(channel.log.entries[started - 1])
        latest = [entry for entry in latest if not self._waits.is_a_listeners(entry)]
        latest.sort(key=lambda entry: -entry.time)
        unjoined = list(self._waits.unjoined())
        return list(dict.fromkeys([*blocked, *unjoined[:_MOST_CHANNELS], *latest[:_MOST_CHANNELS]]))

    def _open_call(self, entry: Entry, blocked: dict[Entry, float]) -> OpenCall:
        channel = entry.channel
        ends_the_pass = entry.path.is_in_backward and self._calls.backward is not None  # DDP waits for it in C++
        blocks_the_work = (entry in blocked or ends_the_pass) and self._calls.is_the_ranks_own(entry)
        may_have_completed_one = channel.log.completed > 0 or not channel.is_queued or bool(self._device.why_blind)
        return OpenCall(
            channel=channel.name,
            position=None if channel.kind == UNNUMBERED else entry.position,
            members=text.runs(channel.members),
            title=entry.describe(),
            arguments=entry.signature.what.text,
            site=entry.path.site,
            seconds=self._me.now - blocked.get(entry, entry.time),
            is_blocked=entry in blocked,
            is_last=entry is self._calls.last,
            holds_up=blocks_the_work or channel.backend != "gloo",  # NCCL's kernels hold up their stream
            note=channel.note,
            offset=entry.offset if channel.is_compared else None,
            is_expected=entry.expected_until > self._me.now,
            has_group_worked=channel.kind != COLLECTIVES or (entry.position > 0 and may_have_completed_one),
            is_on_nccl=channel.backend == "nccl",
            is_a_message=entry.signature.what.family == "message",
        )

    def _notes(self) -> list[str]:
        refusal = self._verdicts.unmended
        if refusal and refusal.is_held_back and refusal.finding:
            return [f"(it was stopped, because {refusal.finding.headline})"]
        notes = [each.note for each in self._calls.channels.values() if each.note]
        return notes[:1]

    def _why_blind(self, blocked: dict[Entry, float]) -> str:
        if any(entry.signature.awaits_a_device for entry in blocked):
            return "Gloo first waits for the work on its GPU, which we don't follow"
        return self._device.why_blind


def _give_the_fates(question: AskFates) -> Procedure[dict[str, str]]:
    fates = yield LookUp({int(rank): process for rank, process in question.processes.items()})
    return {str(rank): fate for rank, fate in fates.items()}
