"""Reads this process's profile. Nothing in it may give a secret away."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Iterable

from ...core import aliases, callsite, device, reports, text
from ...peers.job import Profile

_MOST_SOURCES = 32
_MOST_VARIABLES = 1000
# The only variables whose values are shown
_HARMLESS = re.compile(
    r"(OMP|MKL|OPENBLAS|NUMEXPR)_NUM_THREADS|PYTHON(HASHSEED|OPTIMIZE)|TOKENIZERS_PARALLELISM|PGHARDENING"
    r"|CUDA_(LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS|MODULE_LOADING)|CUBLAS_WORKSPACE_CONFIG|NVIDIA_TF32_OVERRIDE"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF|TORCH_DISTRIBUTED_DEBUG|TORCH_NCCL_(ASYNC_ERROR_HANDLING|BLOCKING_WAIT)"
    r"|(GLOO|NCCL)_SOCKET_IFNAME|NCCL_(DEBUG|PROTO|ALGO|BUFFSIZE|IB_HCA|IB_GID_INDEX|IB_TIMEOUT|NET_GDR_LEVEL)"
    r"|NCCL_(IB|P2P|SHM)_DISABLE|NCCL_(NVLS|CUMEM)_ENABLE"
)
# What launchers, schedulers and shells give each rank or host for itself
_ALWAYS_DIFFERENT = re.compile(
    r"^(SLURMD?|SRUN|OMPI|OPAL|ORTE|PRTE|PMIX?|MPI|I_MPI|HYDRA|PBS|LSB|SSH|XDG|TORCHELASTIC|KUBERNETES|_)(_|$)"
    r"|RANK|HOST|NODE|POD|(^|_)(P?PID|FD|IP|INDEX|SHLVL|(OLD)?PWD|TMPDIR)$|VISIBLE_DEVICES|DEVICE_ORDINAL|CACHE|^KMP_|^__"
)


def read(wanted_sources: list[str] | None, places: Iterable[callsite.Place]) -> Profile:
    """Without `wanted_sources`, the sources are those of the places."""
    modules = {name: aliases.globals_of(each) for name, each in sys.modules.copy().items()}
    profile = Profile(_versions(modules))
    files = {_key(name, each): each["__file__"] for name, each in modules.items() if _is_from_source(each)}
    for key in _keys_of(places, files) if wanted_sources is None else wanted_sources:
        with suppress(OSError, KeyError):
            profile.sources[key] = _digest(key, Path(files[key]).read_bytes())
    for name in sorted(os.environ)[:_MOST_VARIABLES]:
        value = os.environ.get(name, "")
        if _HARMLESS.fullmatch(name):
            profile.harmless_variables[name] = text.printable(value, 80) or "empty"
        elif not _ALWAYS_DIFFERENT.search(name):
            profile.other_variables[text.printable(name, 80)] = _digest(name, os.fsencode(value))
    return profile


def _digest(name: str, content: bytes) -> int:
    return hashlib.sha256(os.fsencode(f"{reports.run} {name} ") + content).digest()[0]


def _is_from_source(module: dict[str, Any]) -> bool:
    return _text_in(module, "__file__").endswith(".py")


def _text_in(module: dict[str, Any], name: str) -> str:
    """Goes by the type, since `isinstance` would make a lazy value load."""
    value = module.get(name)
    return str(value) if issubclass(type(value), str) else ""


def _key(name: str, module: dict[str, Any]) -> str:
    """A file's path may differ between hosts, and its module's name does not."""
    return f"{name.replace('__mp_main__', '__main__')} {os.path.basename(module['__file__'])}"


def _keys_of(places: Iterable[callsite.Place], files: dict[str, str]) -> list[str]:
    keys = {file: key for key, file in files.items()}
    on_the_stack = dict.fromkeys(code.co_filename for code, _ in places)
    known = [file for file in on_the_stack if file in keys and callsite.owner_of(file) <= callsite.FRAMEWORK]
    return [keys[file] for file in sorted(known, key=callsite.owner_of)[:_MOST_SOURCES]]


def _versions(modules: dict[str, dict[str, Any]]) -> dict[str, str]:
    found = {"Python": platform.python_version(), "NCCL": device.nccl_release(), **device.hardware()}
    for name, module in modules.items():
        if "." not in name and not name.startswith("_"):
            found[name] = _version_of(name, module)
    return {name: text.printable(version, 80) for name, version in found.items() if version}


def _version_of(name: str, module: dict[str, Any]) -> str:
    version = _text_in(module, "__version__")
    if version:
        return version
    site, separator, _ = _text_in(module, "__file__").partition(f"-packages{os.sep}")
    return _installed_in(site + separator).get(name.lower(), "") if separator else ""


@lru_cache(maxsize=16)
def _installed_in(site: str) -> dict[str, str]:
    """Goes by the folders' names, since reading every package's metadata takes seconds."""
    folders = (each.stem.partition("-") for each in Path(site).glob("*.dist-info"))
    return {name.lower(): version for name, _, version in folders}
