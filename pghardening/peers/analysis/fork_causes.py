"""Says why ranks have taken different paths. The evidence picks the fix, and where it allows two, both are given."""

from __future__ import annotations

from typing import NamedTuple

from ...core import frameworks, text
from ...core.frameworks import Words
from ...core.paths import TORCH, Frame
from ..records.trails import Trail
from .forks import COLLECTIVES_FILE, Fork, Side, batches

_SAME_BATCHES = "give every rank the same number of batches, or end the epoch on all ranks when the first runs out."
_STOP_TOGETHER = (
    "decide to stop on every rank at once, for example by reducing the flag, and let no rank have fewer batches."
)
SAME_PASSES = (
    "let every rank run the same backward passes, through the same parameters. Look for a batch or a backward pass "
    "that only some ranks skip."
)
_ALIKE = "If every rank does call it, see that it makes as many collectives on each, whatever its data."


class Cause(NamedTuple):
    headline: str
    fix: str
    suspects: list[int]
    may_belong_together: bool = False  # the two calls might be meant for each other


def of_calls(fork: Fork) -> Cause | None:
    """For sides that are each in a call. Only the two largest are compared."""
    if len(fork.sides) < 2 or fork.are_paths_equal:
        return None
    first, second = fork.sides[:2]
    run_out = of_loaders(first, second) or of_loaders(second, first)
    if run_out:
        return run_out
    if _oddness(first, second) == _oddness(second, first):
        return None
    if _oddness(first, second) > _oddness(second, first):
        return _of_the_odd_call(fork, first, second)
    return _of_the_odd_call(fork, second, first)


def with_advice(fix: str, fork: Fork) -> str:
    """Puts the usual fix first, if a side is where a library makes collectives that are easy to overlook."""
    for side in fork.sides:
        branch = [] if side.trail.is_in_backward else fork.branch(side)
        advice = advice_on(branch) or _advice_on_ddp(branch, side.trail)
        if advice:
            return f"{advice} Otherwise, {fix}"
    return fix


def advice_on(frames: list[Frame]) -> str:
    advice = (frameworks.advice_at(each.package, each.file, each.function) for each in frames)
    return next(filter(None, advice), "")


def _advice_on_ddp(branch: list[Frame], trail: Trail) -> str:
    is_in_ddp = bool(branch) and branch[-1].package == TORCH and branch[-1].file == "distributed.py"
    if is_in_ddp and trail.is_new and branch[-1].function.endswith("forward"):
        return "DDP's forward broadcasts the model's buffers, so on one rank alone call `model.module`."
    return ""


def of_an_absence(fork: Fork, is_moving_on: bool, has_just_run_out: bool = False) -> Cause | None:
    """The first side waits in a call, and the second is somewhere else. It may just be slow, so little is proven."""
    if len(fork.sides) < 2 or fork.are_paths_equal:
        return None
    waiting, absent = fork.sides[:2]
    run_out = of_loaders(absent, waiting) if has_just_run_out else None
    if run_out:
        return run_out
    training = absent.trail.training
    if _depth(waiting.trail, training) and not _depth(absent.trail, training):
        return _left(absent, waiting)
    if is_moving_on and waiting.trail.is_new and not waiting.trail.is_in_backward:
        return _alone(fork, waiting, absent)
    return None


def _depth(trail: Trail, training: list[Frame]) -> int:
    """Counts the training loops that the trail is in."""
    depth = 0
    for frame, trained in zip(trail.frames, training):
        if frame.function != trained.function:
            break
        depth += len(set(frame.loops) & set(trained.loops))
        if frame.line != trained.line:
            break
    return depth


def _oddness(side: Side, other: Side) -> tuple[bool, int, bool]:
    """The side that has strayed is the one on a new path, or else in fewer loops, or else outside the backward pass."""
    trail = side.trail
    training = trail.training or other.trail.training
    return trail.is_new and not trail.is_in_backward, -_depth(trail, training), not trail.is_in_backward


def of_loaders(short: Side, other: Side) -> Cause | None:
    length = short.trail.counts.ran_out_after
    theirs = other.trail.counts
    if length is None or length == theirs.ran_out_after or short.trail.is_in_backward:
        return None
    most = max(theirs.batches, theirs.ran_out_after or 0)
    training = short.trail.training
    if most <= length or _depth(short.trail, training) > _depth(other.trail, training):
        return None
    words = words_of(other.trail)
    headline = (
        f"the loader of {text.ranks(short.ranks)} ran out after {batches(length)}, and that of "
        f"{text.ranks(other.ranks)} has given {most}"
    )
    return Cause(headline, _SAME_BATCHES + words.sentence(words.batches), short.ranks)


def _of_the_odd_call(fork: Fork, odd: Side, usual: Side) -> Cause | None:
    is_outside = _depth(odd.trail, odd.trail.training) < _depth(usual.trail, odd.trail.training)
    if is_outside and not _may_be_between_epochs(odd.trail, usual.trail):
        return _left(odd, usual)
    if not odd.trail.is_new or usual.trail.is_new:  # in the first step, every path is new
        return _skipped(fork, odd, usual) if usual.trail.is_in_backward else None
    alone = _alone(fork, odd, usual)
    length = odd.trail.counts.ran_out_after
    have_epochs_matched = length is not None and length == usual.trail.counts.ran_out_after
    if is_outside and not have_epochs_matched:
        return alone._replace(fix=f"{alone.fix} If its loop has ended early instead, {_left(odd, usual).fix}")
    return alone


def _may_be_between_epochs(odd: Trail, usual: Trail) -> bool:
    """Whether both sides may have ended an inner loop, and the usual one has then begun it again."""
    has_stopped_midway = 0 < odd.counts.batches < usual.counts.batches
    return _depth(odd, odd.training) > 0 and not has_stopped_midway


def _left(odd: Side, usual: Side) -> Cause:
    words = words_of(usual.trail)
    headline = f"{_have(odd)} left the training loop, and {_have(usual)} not"
    return Cause(headline, _STOP_TOGETHER + words.sentence(words.stopping), odd.ranks)


def _skipped(fork: Fork, odd: Side, usual: Side) -> Cause:
    name = _function_called(fork, odd)
    headline = f"{_have(odd)} called `{name}` during a backward pass of {text.ranks(usual.ranks)}"
    fix = f"{SAME_PASSES} If there is none, call `{name}` on every rank, not under `if rank == ...`. {_ALIKE}"
    return Cause(headline, fix, odd.ranks)


def _alone(fork: Fork, odd: Side, usual: Side) -> Cause:
    name = _function_called(fork, odd)
    headline = f"{_have(odd)} called `{name}`, and {_have(usual)} not"
    fix = (
        f"call `{name}` on every rank, not only on {text.ranks(odd.ranks)}, since it makes a collective. Look for an "
        "`if rank == ...` round it, or for a test of a value that differs between the ranks."
    )
    if not usual.trail.is_in_backward or not _is_the_users(fork.branch(odd)):
        fix += f" {_ALIKE}"
    framework = fork.shared[-1].package if fork.shared else ""
    if framework and all(each.package for each in fork.branch(odd)):
        fix = (
            "no code of yours is on that path, so look for what the framework is given differently. Give every rank "
            "the same settings, log the same metrics on all, and let callbacks set its flags on all."
        )
    is_the_users = _is_the_users([*fork.branch(odd), *fork.branch(usual)])
    return Cause(headline, fix, odd.ranks, may_belong_together=is_the_users and not usual.trail.is_in_backward)


def _is_the_users(frames: list[Frame]) -> bool:
    return all(each.file == COLLECTIVES_FILE or not each.package for each in frames)


def _function_called(fork: Fork, side: Side) -> str:
    """Returns what the user's code has called after the fork: a library's function, or else one of its own."""
    branch = fork.branch(side)
    if not branch:
        return side.trail.frames[-1].function if side.trail.frames else "it"
    users = [at for at, each in enumerate(branch) if not each.package]
    if not users:
        return next((each for each in branch if each.is_public and each.package != TORCH), branch[0]).function
    called = branch[min(users[-1] + 1, len(branch) - 1)]
    named = [branch[at] for at in users if not branch[at].function.startswith("<")]
    if called.file == COLLECTIVES_FILE and named:
        return named[0].function
    return called.function


def _have(side: Side) -> str:
    return f"{text.ranks(side.ranks)} {'has' if len(side.ranks) == 1 else 'have'}"


def words_of(trail: Trail) -> Words:
    return frameworks.among(each.package for each in (*trail.training, *trail.frames))
