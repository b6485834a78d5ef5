"""A model and a resume for the reproductions."""

from __future__ import annotations

import shutil
import tempfile
import warnings
from contextlib import contextmanager
from importlib import import_module
from typing import Any, Iterator

from ...core.errors import HardeningWarning
from ...core.upstream import dist, torch
from ._upstream import HELPERS, PACKAGE


def dcp() -> Any:
    return import_module(PACKAGE)


def helpers() -> Any:
    return import_module(HELPERS)


def fresh() -> tuple[Any, Any]:
    model = torch.nn.ParameterDict({name: torch.nn.Parameter(torch.ones(1)) for name in ("expert", "trunk")})
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def train(model: Any, optimizer: Any, names: str = "expert trunk") -> list[float]:
    for _ in range(2):
        torch.cat([model[name] for name in names.split()]).pow(4).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [round(parameter.item(), 4) for parameter in model.parameters()]


@contextmanager
def folder() -> Iterator[str]:
    """Shared by the ranks. Inside, a warning of ours is an error, and upstream's errors come unwrapped."""
    name = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(name, 0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", HardeningWarning)
            yield name[0]
    except dcp().CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
    finally:
        dist.barrier()
        shutil.rmtree(name[0], ignore_errors=True)


def round_trip(saved: dict[str, Any], blank: dict[str, Any]) -> dict[str, Any]:
    with folder() as path:
        dcp().save(saved, checkpoint_id=path)
        dcp().load(blank, checkpoint_id=path)
    return blank


def resume(old: tuple[Any, Any], new: tuple[Any, Any]) -> None:
    state = round_trip(*(dict(zip(("model", "optim"), helpers().get_state_dict(*pair))) for pair in (old, new)))
    helpers().set_state_dict(*new, model_state_dict=state["model"], optim_state_dict=state["optim"])
