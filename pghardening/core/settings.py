"""Turns the environment into a mode for each patch."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

# Importing one of these loads the patches. The values are their names on the package index.
LIBRARIES = {"torch": "torch", "megatron": "megatron-core", "torchrec": "torchrec", "torchcomms": "torchcomms"}

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))

MASTER = "PGHARDENING"
ONLY = "PGHARDENING_ONLY"
STALL_SECONDS = "PGHARDENING_STALL_SECONDS"
REPORT_DIR = "PGHARDENING_REPORT_DIR"
NCCLX_AFFECTED = "PGHARDENING_NCCLX_AFFECTED"

_SWITCH = {
    **dict.fromkeys(("off", "0", "false", "f", "no", "n", "none", "disable", "disabled"), "off"),
    **dict.fromkeys(("on", "1", "true", "t", "yes", "y", "all", "enable", "enabled"), "on"),
}
_MODES = {**_SWITCH, "warn": "warn", "strict": "strict"}


def _modules_in(*path: str) -> list[str]:
    folder = os.path.join(PACKAGE_FOLDER, *path)
    if os.path.isdir(folder):
        names = [name.partition(".")[0] for name in os.listdir(folder)]
    else:  # in a zip; pkgutil takes longer to import than all else here
        from pkgutil import iter_modules

        names = [module.name for module in iter_modules([folder])]
    return [name for name in names if name[:1].isalpha()]


def patch_folders() -> dict[str, str]:
    """Maps each patch's name to its folder."""
    return dict(sorted((name, folder) for folder in _modules_in("patches") for name in _modules_in("patches", folder)))


def patch_names() -> list[str]:
    return list(patch_folders())


def toggle(patch_name: str) -> str:
    return f"{MASTER}_{patch_name.upper()}"


def nearest(word: str, choices: Iterable[str]) -> str:
    from difflib import SequenceMatcher

    return max(choices, key=lambda choice: SequenceMatcher(None, word, choice).ratio())


class Settings:
    """The parsed settings. Bad input is ignored and described in `complaints`; it never stops the job."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.complaints: list[str] = []
        self._values = {
            name.upper(): value.strip()
            for name, value in sorted(environment.items(), reverse=True)  # upper case comes last, and wins
            if name.upper().startswith(MASTER) and value.strip()
        }
        folders = patch_folders()
        default, chosen = self._choice(MASTER, _MODES, "on"), self._chosen(folders)
        self.mode = default
        self.modes = {
            name: self._choice(toggle(name), _MODES, default if name in chosen else "off") for name in folders
        }
        self.ncclx_affected = self._choice(NCCLX_AFFECTED, _SWITCH, "off") == "on"
        self.stall_seconds = self._seconds(STALL_SECONDS, 60.0)
        folder = self._values.get(REPORT_DIR)
        try:
            self.report_folder = os.path.abspath(os.path.expanduser(folder)) if folder else ""
        except OSError:
            self.report_folder = ""
            self._complain(f"{REPORT_DIR}={folder!r} is ignored, because the working directory has been deleted.")
        known = [MASTER, ONLY, STALL_SECONDS, REPORT_DIR, NCCLX_AFFECTED, *map(toggle, folders)]
        for name in sorted(set(self._values) - set(known)):
            self._complain(f"{name} is not a setting and is ignored. Did you mean {nearest(name, known)}?")
        if default == "off":
            self.modes, self.complaints = dict.fromkeys(folders, "off"), []
        self.all_off = set(self.modes.values()) == {"off"}

    def _chosen(self, folders: Mapping[str, str]) -> set[str]:
        """Returns the patches that PGHARDENING_ONLY selects, or all of them if it is unset.

        A mistyped name selects nothing, because a user who lists patches wants no others.
        """
        if ONLY not in self._values:
            return set(folders)
        typed = self._values[ONLY].lower().replace("-", "_")
        words = typed.translate(dict.fromkeys(map(ord, ",;:'\"[]"), " ")).split()
        words = [word.strip("/").rpartition("/")[2] for word in words]  # as in checkpoint/ and collectives/overlap
        choices = {*folders, *folders.values()}
        for word in words:
            if word not in choices:
                guess = nearest(word, sorted(choices))
                self._complain(f"{ONLY} lists {word!r}, which is no patch or folder. Did you mean {guess!r}?")
        return {name for name, folder in folders.items() if name in words or folder in words}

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
