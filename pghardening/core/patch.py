"""The Patch class: what a patch declares, and how it reports errors and warnings."""

from __future__ import annotations

import copy
import logging
import warnings
from enum import Enum, IntEnum, auto
from functools import cached_property, lru_cache
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Callable, Hashable, Iterator, NamedTuple, Optional, Sequence, TypeVar

from . import callsite, filters, log, reports, settings, signals, text
from .errors import HardeningError, HardeningWarning, error_for, error_like, message
from .filters import Treatment
from .finding import Finding

if TYPE_CHECKING:
    from .guards import Invocation

Guard = Callable[["Invocation"], Optional[Iterator[None]]]
_PLAIN = Finding("", "")
Listener = TypeVar("Listener", bound=Callable[..., Any])
State = TypeVar("State")

# The states of a patch that is on
ACTIVE = "active"
WAITING = "waiting"
NOT_NEEDED = "not needed"
FAILED = "failed"


class Kind(Enum):
    """What a patch may do to a job. docs/adding-a-patch.md has the rules of each kind."""

    DIAGNOSIS = "diagnoses"
    CHECK = "checks"
    REPAIR = "repairs"
    HINT = "hints"

    @property
    def promise(self) -> str:
        return _PROMISES[self]


_PROMISES = {
    Kind.DIAGNOSIS: "They explain a failure, a stall, a slow rank or a NaN. Outside `strict` they change nothing.",
    Kind.CHECK: "They refuse what is certainly wrong, and warn on direct evidence of harm.",
    Kind.REPAIR: "They give the right result where upstream's is proven wrong, and warn where they can't.",
    Kind.HINT: "They warn of a pattern that correct programs share, and are off by default.",
}


class Harm(Enum):
    """What the fault does to a job without the patch, worst first."""

    WRONG = "silently wrong"
    HANG = "hang or crash"
    ERROR = "unclear error"
    WASTE = "wasted time or memory"


class Phase(IntEnum):
    """The order in which patches see a call. They see its result in the opposite order."""

    PROCESS = auto()  # checks whether this process may make such calls
    DEVICE = auto()  # checks whether the backend supports these tensors
    ARGUMENTS = auto()  # checks what later phases take for granted
    CHECK = auto()
    COPY = auto()  # passes other tensors to upstream
    REINTERPRET = auto()  # passes other views of the tensors to upstream
    COMPARE = auto()  # compares between ranks; comes late, to see only calls that earlier phases let through
    OBSERVE = auto()


class NotNeeded(Exception):
    """Raised by a probe: this release does not have the bug."""


class Unsupported(Exception):
    """Raised by a probe or a reproduction that is known not to work in this environment."""


class Target(NamedTuple):
    """An upstream function. `parameters` names its leading parameters; those after a `|` are in some releases only."""

    module: str
    path: str
    parameters: str = ""
    optional: bool = False
    is_inlined: bool = False  # torch.compile inlines the function, and fails on wrapt's wrapper round a closure

    @property
    def places(self) -> dict[str, int]:
        """Maps each parameter's name to its position."""
        return {name: place for place, name in enumerate(self.parameters.replace("|", " ").split())}


_IS_ON = attrgetter("is_on")


class Event:
    """An event that patches subscribe to with `Patch.on`. `attach` gives a subscriber the guards that emit it."""

    def __init__(self, attach: Callable[[Patch], None] | None = None) -> None:
        self.attach = attach
        self.listeners: dict[Callable[..., Any], list[Patch]] = {}  # each with the patches that share it

    def emit(self, *details: Any, only: Patch | None = None) -> list[Any]:
        """Calls each listener once, and returns their results other than None."""
        try:
            return self._call_the_listeners(details, only)
        finally:
            if signals.held:
                signals.release()

    @signals.holds
    def _call_the_listeners(self, details: Sequence[Any], only: Patch | None) -> list[Any]:
        answers = []
        for listener, sharers in self.listeners.items():
            if only:
                sharers = [only] if only in sharers else []
            try:
                answer = listener(*details) if any(map(_IS_ON, sharers)) else None
            except Exception as error:
                answer = contain(sharers, error)
            if answer is not None:
                answers.append(answer)
        return answers


# Each of these events goes to one patch. STARTED: one of its target modules has been wrapped. STOPPING: it is about
# to be disabled. STATUS_IS_ASKED: `status()` asks what the patch can't check just now, and why.
STARTED = Event()
STOPPING = Event()
STATUS_IS_ASKED = Event()


class Patch:
    """One patch. Each file in patches/ defines one, as PATCH. docs/adding-a-patch.md explains the parts."""

    def __init__(
        self,
        module_name: str,
        *,
        kind: Kind,
        harm: Harm,
        symptom: str,
        cause: str,
        remedy: str,
        affected: str,
        link: str,
        bug: str = "",
        phase: Phase = Phase.CHECK,
        proviso: str = "",
        needs: str = "",
        pasted: str = "",
    ) -> None:
        self.folder, self.name = module_name.split(".")[-2:]
        self.kind = kind
        self.harm = harm
        self.symptom = symptom
        self.cause = cause
        self.remedy = remedy
        self.affected = affected
        self.link = link
        self.bug = bug  # one short line, if the fault is upstream's and not the job's
        self.phase = phase
        self.proviso = proviso  # what `status` adds while the patch is waiting
        self.needs = needs  # a patch that must also be on, such as one whose message carries this one's findings
        self.pasted = pasted  # a pattern for the errors and words that people give to `explain`
        self.probe_release: Callable[[Any], None] = lambda module: None
        self.key = self.name  # differs between a patch and its parts
        self._start_empty()

    def _start_empty(self) -> None:
        self.parts: list[Patch] = []
        self.guards: list[tuple[Target, Guard]] = []
        self.holds_signals = False  # its code runs where stock PyTorch has no Python: see signals.py
        self.fired = 0
        self.settings = settings.Settings({})
        self.mode = "off"
        self._state: Any = None
        self._attached: set[Callable[[Patch], None]] = set()
        self.reset()

    def reset(self) -> None:
        self.states: dict[str, tuple[str, str]] = {}  # by upstream module: the state and its reason
        self.unsupported = False
        self.fault = ""
        self.is_withdrawn = False  # a repair that could not wrap all its targets
        self._has_announced = False
        self._warned: set[Hashable] = set()
        self.drop_state()

    def drop_state(self) -> None:
        if isinstance(self._state, dict):
            self._state.clear()
        elif self._state is not None:
            self._state.__init__()

    # Declaring

    def part(self, kind: Kind, remedy: str) -> Patch:
        """Declares a part of another kind, such as a hint beside a check. It has its own guards and its own mode.

        It shares the patch's name and probe, and may rely on the patch's guards: they run while either is on. So a
        repair, which acts through its guards, has no parts.
        """
        part = copy.copy(self)
        part.kind = kind
        part.remedy = remedy
        part.key = f"{self.name}.{kind.value}"
        part._start_empty()
        self.parts.append(part)
        return part

    def guard(self, *targets: Target) -> Callable[[Guard], Guard]:
        """Declares a guard, which runs before each call of the targets and, if it yields, resumes after the call."""

        def declare(guard: Guard) -> Guard:
            self.guards.extend((target, guard) for target in targets)
            return guard

        return declare

    def on(self, event: Event) -> Callable[[Listener], Listener]:
        """Declares a listener, which gets the event while the patch is on. Its bugs are contained, as in a guard."""

        def declare(listener: Listener) -> Listener:
            if event.attach:
                self.uses(event.attach)
            event.listeners.setdefault(listener, []).append(self)
            return listener

        return declare

    def uses(self, *services: Callable[[Patch], None]) -> None:
        """Lets each shared service declare its guards and listeners on this patch's behalf, once."""
        for attach in services:
            if attach not in self._attached:
                self._attached.add(attach)
                attach(self)

    def keeps(self, kind: Callable[[], State]) -> State:
        """Creates the single object that holds the patch's state. `disable()` resets it."""
        state = kind()
        self._state = state
        return state

    def probe(self, probe: Callable[[Any], None]) -> Callable[[Any], None]:
        """Declares a check that runs on each target module before wrapping. It may raise NotNeeded or Unsupported."""
        self.probe_release = probe
        return probe

    @cached_property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(target.module for target, _ in self.guards))

    @property
    def required_modules(self) -> set[str]:
        return {target.module for target, _ in self.guards if not target.optional}

    @property
    def with_parts(self) -> list[Patch]:
        return [self, *self.parts]

    @property
    def is_on(self) -> bool:
        """Whether its guards and listeners run."""
        if self.mode == "off":
            return any(part.is_on for part in self.parts)
        return not self.is_withdrawn

    def is_active(self, module: str) -> bool:
        return self.is_on and self.states.get(module, ("",))[0] == ACTIVE

    @property
    def may_change_results(self) -> bool:
        """Whether it may change what a job that finishes on stock computes. In `warn`, a repair only lifts errors."""
        return self.kind is Kind.REPAIR and self.is_on and self.mode != "warn"

    @property
    def is_asked_to_repair(self) -> bool:
        """Whether its own variable switches it on. That is needed where jobs may well make up for the bug."""
        return self.may_change_results and bool(self.settings.own_mode(self.name))

    @property
    def _may_refuse(self) -> bool:
        if self.kind in (Kind.DIAGNOSIS, Kind.HINT):
            return self.mode == "strict"
        return self.mode in ("on", "strict")

    # Errors, warnings and log messages

    def refuse(
        self, problem: str, fix: str, like: type[BaseException] = RuntimeError, finding: Finding = _PLAIN
    ) -> None:
        """Raises for what is certainly wrong, or warns in the mode `warn`. `like` is upstream's own error class."""
        if not self._may_refuse:
            self.warn(problem, fix, finding=finding)
            return
        raise self._about(error_like(like, self._say(problem, fix, "error", finding)), finding)

    def replace(self, error: BaseException, problem: str, fix: str, finding: Finding = _PLAIN) -> None:
        """Replaces upstream's error with ours, which quotes it and has it as its cause. The mode `warn` only warns."""
        if self.mode in ("on", "strict"):
            original = f"\n  The original error: {text.cause(error, 4000)}"
            said = self._say(problem + original, fix, "error", finding)
            if finding.is_brief:
                said = message(self.name, text.one_line(problem + original), fix)
            try:
                replacement = error_for(error, said)
            except TypeError:  # no subclass is possible, so keep upstream's error, which handlers must still catch
                self.fired -= 1
            else:
                raise self._about(replacement, finding) from error
        if not finding.may_be_handled:
            self.warn(problem, fix, finding=finding)

    @staticmethod
    def _about(error: HardeningError, finding: Finding) -> HardeningError:
        error.suspects = None if finding is _PLAIN else finding.suspects
        return error

    def doubt(self, problem: str, fix: str, once: Hashable = None) -> None:
        """Warns about something that may be deliberate, or refuses it in the mode `strict`."""
        if self.mode == "strict":
            self.refuse(problem, fix)
        self.warn(problem, fix, once)

    def warn(self, problem: str, fix: str, once: Hashable = None, finding: Finding = _PLAIN) -> list[str] | None:
        """Warns once for each value of `once`, by default for each line of the user's code.

        A warning with a `finding` is about several ranks. If a filter that doesn't name pghardening ignores such a
        warning, it is logged instead. Returns the logs that it went to, or None if it is not to be shown anywhere.
        """
        if self.mode == "off":
            return None
        frame = callsite.user_frame()
        file = frame.f_code.co_filename
        line = frame.f_lineno
        module = frame.f_globals.get("__name__", "")
        key = (file, line) if once is None else once
        if key in self._warned:
            self.fired += 1
            return None
        self._warned.add(key)
        treatment = filters.treatment(message(self.name, problem, fix), module, line)
        is_logged = treatment is Treatment.IGNORED_WITH_ALL and finding is not _PLAIN
        said = self._say(problem, fix, "warning", finding, key, is_logged)
        warnings.warn_explicit(said, HardeningWarning, file, line, module)
        if is_logged:
            return log.destinations()
        return log.standard_error() if treatment is Treatment.SHOWN else None

    def log(self, finding: Finding) -> None:
        """Logs a finding that the operator must see at once. Any thread may call this."""
        self._say(finding.problem, finding.fix, "warning", finding, is_logged=True)

    def repair(self, problem: str, change: str) -> bool:
        """Returns whether to change a result, and says so, or else what the patch would have done.

        `change` completes the sentence "The patch ...".
        """
        if self.may_change_results:
            self.announce(f"{problem}. The patch {change}.")
            return True
        self.warn(f"{problem}. The mode `warn` leaves that as it is", self.offer(change), once="repair")
        return False

    def offer(self, change: str) -> str:
        return f"set {settings.toggle(self.name)}=on, and the patch {change}."

    def announce(self, change: str) -> None:
        """Logs, once, that a repair has acted, so that a changed loss curve has its explanation."""
        if self.kind is not Kind.REPAIR:
            raise TypeError(f"{self.key} is no repair")
        self.fired += 1
        if not self._has_announced:
            self._has_announced = True
            said = f"pghardening[{self.name}]: {change}\nTurn off: {settings.toggle(self.name)}=off"
            log.write(said, reports.write(self.name, "repair", said, _PLAIN, None))

    def _say(
        self, problem: str, fix: str, kind: str, finding: Finding, identity: Hashable = None, is_logged: bool = False
    ) -> str:
        self.fired += 1
        said = message(self.name, problem, fix) if fix else f"pghardening[{self.name}]: {problem}"
        if finding.may_be_handled:
            return said
        if finding.identity is not None:
            identity = finding.identity
        elif identity is None:
            identity = callsite.user_line()
        fields = reports.write(self.name, finding.kind or kind, said, finding, identity)
        if is_logged:
            log.write(said, fields)
        else:
            log.notify(said, fields, logging.ERROR if kind == "error" else logging.WARNING)
        return said


def contained(patches: Sequence[Patch], function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs these patches' code outside any guard. If that code has a bug, logs it and returns None."""
    try:
        return _run_contained(patches, function, arguments)
    finally:
        if signals.held:
            signals.release()


@signals.holds
def _run_contained(patches: Sequence[Patch], function: Callable[..., Any], arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return contain(patches, error)


def contain(patches: Sequence[Patch], error: Exception) -> Any:
    """Re-raises a guard's exception if it is meant for the caller, and otherwise records it as our own bug."""
    # A warning is raised under `-W error`.
    if isinstance(error, (HardeningError, HardeningWarning)) or signals.is_from_a_handler(error):
        raise error
    fault(patches, error)


def fault(patches: Sequence[Patch], error: BaseException) -> None:
    """Logs a bug of our own and marks the patches that share the code as failed. The job goes on."""
    patches = [each for each in patches if each.is_on] or patches
    if len({each.name for each in patches}) == 1:
        name = patches[0].name
        reason = f"internal fault, {text.cause(error)}"
    else:
        name = "core"
        reason = f"internal fault in shared code, {text.cause(error)}"
    if not all(patch.fault for patch in patches):
        log.write(f"pghardening[{name}]: the job goes on after an {reason}", error=error)
    for patch in patches:
        patch.fault = patch.fault or reason


@lru_cache(maxsize=None)
def load_patches() -> dict[str, Patch]:
    folders = settings.patch_folders()
    return {name: import_module(f"..patches.{folders[name]}.{name}", __package__).PATCH for name in folders}
