"""What `status()` says of each patch."""

from __future__ import annotations

from typing import Any, Dict

from .patch import ACTIVE, FAILED, NOT_NEEDED, STATUS_IS_ASKED, WAITING, Patch, load_patches
from .settings import LIBRARIES, MASTER, Settings, patch_names
from .upstream import why_absent

_PRECEDENCE = FAILED, ACTIVE, NOT_NEEDED, WAITING


class Status(Dict[str, Any]):
    """One patch's status. A field can be read as `record.state` or as `record["state"]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def of_every_patch(settings: Settings | None, fault: str) -> list[Status]:
    """`settings` is None while pghardening is disabled, and `fault` says why nothing could be installed, if so."""
    settings = settings or Settings({MASTER: "off"})
    if fault:  # the patches themselves may be what can't be loaded
        failed = {"kind": "", "mode": settings.mode, "state": FAILED, "reason": fault, "fired": 0}
        return [Status(name=name, **failed, parts={}) for name in patch_names()]
    return [_status(patch, settings) for patch in load_patches().values()]


def _status(patch: Patch, settings: Settings) -> Status:
    modes = {each: settings.mode_of(each.name, each.kind.value) for each in patch.with_parts}
    running = [each for each, mode in modes.items() if mode != "off"]
    if not running:
        state = "off"
        reason = ""
    else:
        installed = [patch, *(each for each in running if each.guards)]
        state, reason = min(map(_state_and_reason, installed), key=_precedence)
    return Status(
        name=patch.name,
        kind=patch.kind.value,
        mode=modes[running[0]] if running else "off",
        state=state,
        reason=reason,
        fired=sum(each.fired for each in patch.with_parts),
        parts={each.kind.value: modes[each] for each in patch.parts},
    )


def _precedence(state_and_reason: tuple[str, str]) -> int:
    return _PRECEDENCE.index(state_and_reason[0])


def _state_and_reason(patch: Patch) -> tuple[str, str]:
    if patch.fault:
        return FAILED, patch.fault
    watched = [module for module in patch.modules if module.partition(".")[0] in LIBRARIES]
    states = {module: _state_in(patch, module) for module in watched}
    state, reason = min(states.values(), key=_precedence)
    if state != FAILED:
        required = {module: states[module] for module in watched if module in patch.required_modules}
        state, reason = _deciding_state(required) or (state, reason)
    if state == WAITING and patch.proviso:
        return state, f"{reason}; {patch.proviso}"
    unchecked = _unchecked(patch) if state == ACTIVE else ""
    if unchecked:
        return state, f"unchecked: {unchecked}"
    return state, reason


def _deciding_state(required: dict[str, tuple[str, str]]) -> tuple[str, str] | None:
    """A patch's guards in torch may be in place though it has nothing to do, as those of shared services are."""
    of_other_libraries = [state for module, state in required.items() if module.partition(".")[0] != "torch"]
    if of_other_libraries:
        return min(of_other_libraries, key=_precedence)
    return next((state for state in required.values() if state[0] == NOT_NEEDED), None)


def _state_in(patch: Patch, module: str) -> tuple[str, str]:
    if module in patch.states:
        return patch.states[module]
    absence = why_absent(module)
    if not absence:
        return WAITING, f"{module} is not imported yet"
    if module in patch.required_modules:
        return FAILED, absence
    return NOT_NEEDED, absence


def _unchecked(patch: Patch) -> str:
    if patch.needs and load_patches()[patch.needs].mode == "off":
        return f"it needs {patch.needs}, which is off"
    return "; ".join(filter(None, STATUS_IS_ASKED.emit(only=patch)))
