"""Brings the evidence on a fact before its judge, and reports what the judge finds."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import groupby

from ...core import text
from ...core.parties import parties
from ..records.calls import Excerpt
from ..records.letters import AskDigests, AskPosting
from ..records.outcomes import FactVerdict
from ..records.status import Posting
from .actions import Procedure
from .directory import Directory
from .echoes import Echoes
from .fact import TOO_SMALL, Disagreement, FactLog, Overview
from .facts import Facts, highest_first
from .mail import Investigation, Mail
from .member import Member
from .questions import Questions
from .verdicts import Verdicts

_MOST_WITNESSES = 256  # the most peers to ask for their postings, which may be large
_LONGEST_EXCUSE = 128  # in postings, so that the next look still finds the start of a new difference


class Judging:
    def __init__(
        self,
        me: Member,
        directory: Directory,
        mail: Mail,
        facts: Facts,
        verdicts: Verdicts,
        questions: Questions,
        echoes: Echoes,
    ) -> None:
        self._excused_until: dict[str, int] = {}  # by fact whose difference was too small: when to look again
        self._suspected_at: dict[str, object] = {}  # by fact: what must change before it is looked into again
        self._me = me
        self._directory = directory
        self._mail = mail
        self._facts = facts
        self._verdicts = verdicts
        self._questions = questions
        self._echoes = echoes
        mail.handle(AskDigests, self._give_the_digests)
        mail.handle(AskPosting, self._give_a_posting)
        mail.handle(FactVerdict, self._hear)

    def _judged(self) -> list[FactLog]:
        return [each for each in self._facts.logs.values() if each.is_judged]

    def ranks_to_read(self) -> set[int]:
        ranks: set[int] = set()
        for fact in self._judged():
            if fact.must_agree:
                ranks.update(fact.tree.neighbours)
            elif fact.rules.on_overview:
                ranks.update(fact.tree.children)
        return ranks

    def has_an_awaited_posting(self) -> bool:
        return any(fact.rules.is_awaited and fact.newest for fact in self._judged())

    def awaited(self) -> set[int]:
        """Returns the ranks whose postings are still needed at the end of the job."""
        ranks: set[int] = set()
        for fact in self._judged():
            if fact.must_agree:
                ranks.update(rank for rank in fact.tree.neighbours if self._is_behind(fact, rank))
            elif fact.rules.is_awaited and fact.newest:
                ranks.update(rank for rank in fact.tree.children if self._is_yet_to_post(fact, rank))
        return ranks

    def _is_behind(self, fact: FactLog, rank: int) -> bool:
        summary = self._facts.summary_of(fact, rank)
        return bool(summary and summary.digests and summary.digests[-1][0] < fact.count - 1)

    def _is_yet_to_post(self, fact: FactLog, rank: int) -> bool:
        summary = self._facts.summary_of(fact, rank)
        return rank in self._directory.statuses and not (summary and (summary.latest or summary.standing))

    # Overviews

    def show_the_overviews(self, period: float, is_last: bool) -> Procedure[None]:
        for fact in self._judged():
            judge = fact.rules.on_overview
            if not judge or not fact.tree.is_root:
                continue
            overview = self._overview(fact, period, is_last)
            finding = judge(overview) if overview else None
            if not finding:
                continue
            verdict = FactVerdict(
                finding=finding, fact=fact.name, is_error=bool(fact.rules.is_error), leader=self._me.rank
            )
            if fact.rules.repeats:
                yield from self._echoes.log(finding)
                continue
            self._facts.stop_judging(fact, "")
            if verdict.is_error:
                yield from self._mail.inquire(FactVerdict, fact.name, partial(self._tell_all, fact, verdict))
            else:
                yield from self._verdicts.accept_a_warning(verdict, fact.rules.is_logged)

    def _overview(self, fact: FactLog, period: float, is_last: bool) -> Overview | None:
        standing = self._facts.standing(fact)
        if not standing:
            return None
        postings = {each.rank: each for each in standing.highest}
        for rank in (self._me.rank, *fact.tree.children):
            latest = self._facts.latest_of(fact, rank)
            if latest:
                postings[rank] = latest
        return Overview(
            postings=sorted(postings.values(), key=highest_first),
            typical=standing.typical,
            posted=standing.count,
            members=len(fact.tree.members),
            now=self._me.now,
            period=period,
            is_last=is_last,
        )

    def _tell_all(self, fact: FactLog, verdict: FactVerdict) -> Investigation[FactVerdict]:
        return verdict, (yield from self._directory.present(fact.tree.members))

    # Disagreements

    def look_for_disagreements(self, is_leaving: bool) -> Procedure[None]:
        for fact in self._judged():
            peer = self._differing_neighbour(fact)
            if peer is None or (fact.count < self._excused_until.get(fact.name, 0) and not is_leaving):
                continue
            moment = fact.count, self._facts.summary_of(fact, peer), is_leaving, self._me.now // self._me.answer_seconds
            if moment != self._suspected_at.get(fact.name):
                yield from self._trace(fact, peer, is_leaving)
                self._suspected_at[fact.name] = moment

    def _differing_neighbour(self, fact: FactLog) -> int | None:
        if not fact.must_agree:
            return None
        for rank in fact.tree.neighbours:
            summary = self._facts.summary_of(fact, rank)
            shared = [pair for pair in summary.digests if pair[0] in fact.kept] if summary else []
            if shared and fact.kept[shared[-1][0]].digest != shared[-1][1]:
                return rank
        return None

    def _trace(self, fact: FactLog, peer: int, is_leaving: bool) -> Procedure[None]:
        present = yield from self._directory.present([peer])
        theirs = (yield from self._mail.ask(present, AskDigests(fact.name))).get(peer)
        if not theirs:
            return
        numbers = [number for number in range(theirs.start, theirs.stop) if number in fact.kept]
        differs = {number: fact.kept[number].digest != theirs.key_at(number) for number in numbers}
        first = self._start_of_a_lasting_difference(fact, differs, is_leaving)
        if first is not None:
            is_start_known = first == 0 or first - 1 in differs
            investigate = partial(self._investigate, fact, peer, range(first, numbers[-1] + 1), is_start_known)
            yield from self._mail.inquire(FactVerdict, fact.name, investigate)

    def _start_of_a_lasting_difference(self, fact: FactLog, differs: dict[int, bool], is_leaving: bool) -> int | None:
        last = max(differs, default=0)
        # With the value None, a patch says that the ranks may agree again.
        if not differs.get(last) or not fact.newest or fact.newest.posting.value is None:
            return None
        *healed, length = [len(list(run)) for is_different, run in groupby(differs.values()) if is_different]
        first = last - length + 1
        lasting = fact.kept[last].lasting
        is_over = is_leaving or self._me.now - fact.kept[first].time >= lasting.seconds
        if length < (lasting.at_the_end if is_over else lasting.postings):
            return None
        # Values that have differed for as long before, and then agreed again, may do so on purpose.
        return first if length > max(healed, default=0) else None

    def _investigate(
        self, fact: FactLog, peer: int, numbers: range, is_start_known: bool
    ) -> Investigation[FactVerdict]:
        audience = yield from self._directory.present(fact.tree.members)
        witnesses = sorted({*audience[:_MOST_WITNESSES], peer})
        earliest = yield from self._survey(fact, witnesses, numbers[0])
        latest = yield from self._survey(fact, witnesses, numbers[-1])
        verdict = FactVerdict(fact=fact.name)
        if any(len({each.offset for each in postings}) > 1 for postings in (earliest, latest)):
            return replace(verdict, is_misaligned=True), audience
        if len(latest) < 2 or not fact.rules.on_disagreement:
            return verdict, []
        if len(earliest) < len(latest):  # some ranks no longer have the first posting
            earliest = latest
            is_start_known = False
        finding = fact.rules.on_disagreement(Disagreement(earliest, latest, is_start_known))
        if finding is TOO_SMALL:
            self._excused_until[fact.name] = fact.count + min(fact.count, _LONGEST_EXCUSE)
            return verdict, []
        verdict.ends_audit = True
        if finding:
            ranks = text.runs(sorted(each.rank for each in latest))
            verdict.finding = replace(finding, ranks=ranks, hosts=self._directory.hosts(finding.suspects))
            verdict.is_error = bool(fact.rules.is_error)
            if finding.kind == "drift":
                alike = parties({each.rank: each.value for each in latest})
                yield from self._questions.add_the_differences(verdict.finding, list(alike.values()))
        return verdict, audience

    def _survey(self, fact: FactLog, peers: list[int], number: int) -> Procedure[list[Posting]]:
        question = AskPosting(fact.name, number)
        replies = yield from self._mail.ask(peers, question)
        own = yield from self._give_a_posting(question)
        return [each for each in (own, *replies.values()) if isinstance(each, Posting)]

    def _give_the_digests(self, question: AskDigests) -> Procedure[Excerpt | None]:
        yield from ()
        fact = self._facts.logs.get(question.fact)
        return fact.excerpt() if fact and fact.is_judged else None

    def _give_a_posting(self, question: AskPosting) -> Procedure[Posting | None]:
        yield from ()
        fact = self._facts.logs.get(question.fact)
        kept = fact.kept.get(question.number) if fact and fact.is_judged else None
        return kept.posting if kept else None

    def _hear(self, verdict: FactVerdict) -> Procedure[None]:
        fact = self._facts.logs.get(verdict.fact)
        if not fact or (verdict.ends_audit and not fact.is_judged):  # another rank's inquiry came first
            return
        if verdict.is_misaligned:
            self._facts.stop_judging(fact, f"the ranks' counts for the values of {fact.label} are out of step")
        elif verdict.ends_audit and verdict.finding:
            self._facts.stop_judging(fact, f"the audit of the values of {fact.label} has ended at a difference")
        elif verdict.ends_audit:
            self._facts.stop_judging(fact, "")
        if verdict.is_error:
            yield from self._verdicts.accept_an_error(verdict)
        else:
            yield from self._verdicts.accept_a_warning(verdict, fact.rules.is_logged)
