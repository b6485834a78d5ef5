"""Turns the environment into a mode for each patch."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

# Importing one of these loads the patches. The values are their names on the package index.
LIBRARIES = {
    "torch": "torch",
    "megatron": "megatron-core",
    "torchrec": "torchrec",
    "torchcomms": "torchcomms",
}

MASTER = "PGHARDENING"
STALL_SECONDS = "PGHARDENING_STALL_SECONDS"
NCCLX_AFFECTED = "PGHARDENING_NCCLX_AFFECTED"

_SWITCH = {"off": "off", "0": "off", "false": "off", "no": "off"}
_SWITCH.update({"on": "on", "1": "on", "true": "on", "yes": "on"})
_MODES = {**_SWITCH, "warn": "warn", "strict": "strict"}


def patch_names() -> list[str]:
    files = os.listdir(os.path.join(os.path.dirname(__file__), "patches"))
    return sorted(file[:-3] for file in files if file.endswith(".py") and file[0].isalpha())


def toggle(patch_name: str) -> str:
    return f"{MASTER}_{patch_name.upper()}"


def nearest(word: str, choices: Iterable[str]) -> str:
    from difflib import SequenceMatcher

    return max(choices, key=lambda choice: SequenceMatcher(None, word, choice).ratio())


class Settings:
    """Bad input is left out and described in `complaints`; it never stops the job."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.complaints: list[str] = []
        self._values = {
            name.upper(): value.strip()
            for name, value in sorted(environment.items(), reverse=True)  # upper case comes last, and wins
            if name.upper().startswith(MASTER) and value.strip()
        }
        names = patch_names()
        default = self._choice(MASTER, _MODES, "on")
        self.modes = {name: self._choice(toggle(name), _MODES, default) for name in names}
        self.ncclx_affected = self._choice(NCCLX_AFFECTED, _SWITCH, "off") == "on"
        self.stall_seconds = self._seconds(STALL_SECONDS, 60.0)
        known = [MASTER, STALL_SECONDS, NCCLX_AFFECTED, *map(toggle, names)]
        for name in sorted(set(self._values) - set(known)):
            self._complain(f"{name} is not a setting and is ignored. Did you mean {nearest(name, known)}?")
        if default == "off":
            self.modes, self.complaints = dict.fromkeys(names, "off"), []
        self.all_off = set(self.modes.values()) == {"off"}

    def _choice(self, name: str, choices: Mapping[str, str], default: str) -> str:
        value = self._values.get(name, default)
        if value.lower() in choices:
            return choices[value.lower()]
        guess = nearest(value.lower(), choices)
        self._complain(f"{name}={value!r} is not valid, so {default!r} applies. Did you mean {guess!r}?")
        return default

    def _seconds(self, name: str, default: float) -> float:
        value = self._values.get(name, default)
        try:
            if float(value) > 0:
                return float(value)
        except ValueError:
            pass
        self._complain(f"{name}={value!r} is not a positive number of seconds, so {default:g} applies.")
        return default

    def _complain(self, text: str) -> None:
        self.complaints.append(f"pghardening: {text}")
