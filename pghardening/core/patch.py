"""What a patch declares, and how it speaks."""

from __future__ import annotations

import logging
import sys
import warnings
from enum import Enum
from functools import lru_cache
from importlib import import_module
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any, Callable, Dict, Hashable, Iterator, NamedTuple, Optional, Union

from . import callsite, settings, text
from .errors import HardeningError, HardeningWarning, error_like, message
from .upstream import C10D

if TYPE_CHECKING:
    from ..calls.call import Call
    from .guards import Invocation

logger = logging.getLogger("pghardening")

Guard = Callable[["Invocation"], Optional[Iterator[None]]]


class Inspection(NamedTuple):
    """A guard that only looks, and costs less for it: `look` gets the call's input, output and Splits."""

    look: Callable[[Any, Any, Any], None]


class OnFailure:
    """A guard that only sees upstream's error, and costs next to nothing while there is none."""

    def __init__(self, explain: Callable[[BaseException], None]) -> None:
        self.explain = explain

    def __call__(self, invocation: Invocation) -> Iterator[None]:
        yield
        if invocation.error:
            self.explain(invocation.error)


Check = Callable[["Call"], Union[Guard, Inspection, None]]


class Harm(Enum):
    """What the fault does to a job without the patch, worst first."""

    WRONG = "silently wrong"
    HANG = "hang or crash"
    ERROR = "unclear error"
    WASTE = "wasted time or memory"


class NotNeeded(Exception):
    """Raised by a probe: this release does not have the bug."""


class Unsupported(Exception):
    """Raised by a probe or a reproduction: it is known not to work here."""


class Target(NamedTuple):
    """An upstream function. `parameters` names its leading ones; those after a `|` are in some releases."""

    module: str
    path: str
    parameters: str = ""
    optional: bool = False

    @property
    def places(self) -> dict[str, int]:
        """Each parameter's position."""
        return {name: place for place, name in enumerate(self.parameters.replace("|", " ").split())}


class Status(Dict[str, Any]):
    """Reads as `record.state` and as `record["state"]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Patch:
    """Each file in patches/ holds one, as PATCH. docs/adding-a-patch.md explains the parts."""

    def __init__(
        self,
        module_name: str,
        *,
        harm: Harm,
        symptom: str,
        cause: str,
        remedy: str,
        affected: str,
        link: str,
        order: int = 0,
        proviso: str = "",
        seconds: float = 15,
        world: int = 2,
    ) -> None:
        self.folder, self.name = module_name.split(".")[-2:]
        self.harm = harm
        self.symptom, self.cause, self.remedy, self.affected, self.link = (
            symptom,
            cause,
            remedy,
            affected,
            link,
        )
        self.order = order  # among the patches of one function, the lowest sees the call first
        self.proviso = proviso  # what `status` adds while the patch is waiting
        self.seconds = seconds  # after which its reproduction counts as a hang
        self.world = world  # the ranks of its reproduction
        self.guards: list[tuple[Target, Guard]] = []
        self.check_call: Check | None = None
        self.probe_release: Callable[[Any], None] = lambda module: None
        self.set_up: Callable[[], None] = lambda: None
        self.tear_down: Callable[[], None] = lambda: None
        self.reproduce: Callable[[int], object] | None = None
        self.fired = 0
        self.settings = settings.Settings({})
        self.mode = "off"
        self.reset()

    def reset(self) -> None:
        self.states: dict[str, tuple[str, str]] = {}  # by upstream module: the state and its reason
        self.unchecked = ""
        self.unsupported = False
        self._fault = ""
        self._has_announced = False
        self._warned: set[Hashable] = set()

    # Declaring

    def guard(self, *targets: Target) -> Callable[[Guard], Guard]:
        """Runs before each call of the targets and, if it yields, also after."""

        def declare(guard: Guard) -> Guard:
            self.guards.extend((target, guard) for target in targets)
            return guard

        return declare

    def check(self, check: Check) -> Check:
        """Runs once for each distinct call to torch.distributed, and may return what guards its repeats."""
        self.check_call = check
        return check

    def probe(self, probe: Callable[[Any], None]) -> Callable[[Any], None]:
        """Runs on the target's module before wrapping, and may raise NotNeeded or Unsupported."""
        self.probe_release = probe
        return probe

    def reproduction(self, reproduce: Callable[[int], object]) -> Callable[[int], object]:
        """Meets the fault on one of `world` ranks. A wrong result is an AssertionError."""
        self.reproduce = reproduce
        return reproduce

    @property
    def modules(self) -> list[str]:
        watched = [C10D] if self.check_call else []
        return list(dict.fromkeys([*watched, *(target.module for target, _ in self.guards)]))

    # Speaking

    def refuse(self, problem: str, fix: str, like: type[BaseException] = RuntimeError) -> None:
        """For what is certainly wrong. `like` is the class of upstream's own error."""
        if self.mode == "warn":
            return self.warn(problem, fix)
        self.fired += 1
        raise error_like(like, message(self.name, problem, fix))

    def replace(self, error: BaseException, problem: str, fix: str) -> None:
        """For an error that upstream has raised. It becomes the cause, and its text is kept."""
        if self.mode == "warn":
            return self.warn(problem, fix)
        self.fired += 1
        said = message(self.name, f"{problem}\n  The original error: {text.cause(error, 1000)}", fix)
        replacement = error_like(type(error), said)
        vars(replacement).update(vars(error))
        raise replacement from error

    def doubt(self, problem: str, fix: str, once: Hashable = None) -> None:
        """For what may be deliberate."""
        if self.mode == "strict":
            self.refuse(problem, fix)
        self.warn(problem, fix, once)

    def warn(self, problem: str, fix: str, once: Hashable = None) -> None:
        """Warns once for each value of `once`, by default for each line of the user's code."""
        self.fired += 1
        frame = callsite.user_frame()
        file, line = frame.f_code.co_filename, frame.f_lineno
        key = (file, line) if once is None else once
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn_explicit(message(self.name, problem, fix), HardeningWarning, file, line)

    def announce(self, change: str) -> None:
        """For a repair that changes a job's numbers: logs it once, so that a changed loss curve has its explanation."""
        self.fired += 1
        if not self._has_announced:
            self._has_announced = True
            logger.warning("pghardening[%s]: %s\nTurn off: %s=off", self.name, change, settings.toggle(self.name))

    def contain(self, error: Exception) -> None:
        """For an error out of a check or a guard: raises it again if it is for the caller, and else it is a fault."""
        # A warning is raised under `-W error`.
        is_meant = isinstance(error, (HardeningError, HardeningWarning))
        if is_meant or callsite.is_from_a_signal_handler(error):
            raise error
        self.fault(error)

    def fault(self, error: BaseException, log: bool = True) -> None:
        """For a bug of our own: the job goes on."""
        if not self._fault:
            self._fault = f"internal fault, {text.cause(error)}"
            if log:
                logger.warning("pghardening[%s]: the job goes on after an %s", self.name, self._fault, exc_info=error)

    # Reporting

    def status(self, mode: str) -> Status:
        state, reason = ("off", "") if mode == "off" else self._state()
        return Status(name=self.name, mode=mode, state=state, reason=reason, fired=self.fired)

    def _state(self) -> tuple[str, str]:
        if self._fault:
            return "failed", self._fault
        states = [self.states.get(module) or _unimported(module) for module in self.modules]
        state, reason = min(states, key=lambda each: ("failed", "active", "not needed", "waiting").index(each[0]))
        if state == "waiting" and self.proviso:
            return state, f"{reason}; {self.proviso}"
        return state, f"unchecked: {self.unchecked}" if state == "active" and self.unchecked else reason


def _unimported(module: str) -> tuple[str, str]:
    """A module that its imported package doesn't hold has moved, and its hook will never fire."""
    package, _, _ = module.rpartition(".")
    path = getattr(sys.modules.get(package), "__path__", None)
    if path is not None and module not in sys.modules and not PathFinder.find_spec(module, path):
        return "failed", f"{package} has no module {module}"
    return "waiting", f"{module} is not imported yet"


@lru_cache(maxsize=None)
def load_patches() -> dict[str, Patch]:
    folders = settings.patch_folders()
    return {name: import_module(f"..patches.{folders[name]}.{name}", __package__).PATCH for name in folders}
