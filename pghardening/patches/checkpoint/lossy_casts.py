from __future__ import annotations

from functools import lru_cache
from typing import Any, Iterator

from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target, contained
from ...core.upstream import own_rank, torch
from .._tensors import is_plain, local
from . import _upstream as upstream

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="`dcp.load` casts a saved tensor to a type that can't hold it: a counter wraps, a weight becomes infinite.",
    cause="It copies into the tensor that it is given, whatever the two types are.",
    remedy="Warns if a value overflows, an integer changes, or a fraction or an imaginary part is lost. Rounding "
    "between floating-point types is silent.",
    affected="torch 2.4, 2.13 and 2.16.",
    link="https://github.com/pytorch/pytorch/issues/187138",
)
PATCH.probe(upstream.probe)


@PATCH.guard(Target(f"{upstream.PACKAGE}.filesystem", "FileSystemReader.read_data", "self plan planner"))
def watch_the_copies(invocation: Invocation) -> Iterator[None]:
    planner = invocation["planner"]
    stored = getattr(getattr(planner, "metadata", None), "state_dict_metadata", {})
    targets, keys = getattr(planner, "state_dict", {}), {}
    for item in invocation["plan"].items:
        saved, target = stored.get(item.storage_index.fqn), targets.get(item.dest_index.fqn)
        is_tensor = hasattr(saved, "properties") and _is_readable(target)
        if is_tensor and _may_lose(saved.properties.dtype, target.dtype):  # type: ignore[union-attr]
            keys[_address(target)] = item.dest_index.fqn
    if not keys:
        return
    damaged: dict[str, str] = {}

    def look_at(function: Any, args: Any) -> None:
        if function is torch.Tensor.copy_ and _is_readable(args[0]) and _address(args[0]) in keys:
            target, source = args[:2]
            if _may_lose(source.dtype, target.dtype) and _loses(source, target.dtype):
                damaged[keys[_address(target)]] = f"{source.dtype} into {target.dtype}".replace("torch.", "")

    class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        """Intercepts the reader's copy_(), the only place that has both the saved values and their target."""

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            contained([PATCH], look_at, function, args)
            return function(*args, **(kwargs or {}))

    with Watch():
        yield
    if damaged and not invocation.error:
        listed = "; ".join(f"{key!r}, {cast}" for key, cast in list(damaged.items())[:8])
        PATCH.doubt(
            f"dcp.load on rank {own_rank()} cast saved values to a type that can't hold them: {listed}",
            "load into a tensor of the saved type.",
        )


def _is_readable(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and is_plain(local(tensor))


def _address(tensor: Any) -> int:
    return int(local(tensor).untyped_storage().data_ptr())


@lru_cache(maxsize=None)
def _may_lose(saved: Any, target: Any) -> bool:
    if saved == target or saved == torch.bool or "float4" in f"{saved}{target}":
        return False
    if saved.is_complex and not target.is_complex:
        return True
    if _is_inexact(saved) and _is_inexact(target):
        return bool(torch.finfo(saved).max > 2 * torch.finfo(target).max)  # bfloat16 has float32's range
    return True


def _is_inexact(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def _loses(source: Any, dtype: Any) -> bool:
    if not source.numel():
        return False
    if source.is_complex():
        if not dtype.is_complex and source.imag.any():
            return True
        source = torch.view_as_real(source) if dtype.is_complex else source.real
    if not (source.is_floating_point() and _is_inexact(dtype)):
        cast = source.to(dtype)
        return not (torch.equal(cast.to(source.dtype), source) and torch.equal(cast.double() < 0, source.double() < 0))
    source, most = source.float() if source.element_size() == 1 else source, torch.finfo(dtype).max
    if all(abs(each.item()) <= most for each in source.aminmax()):
        return False
    # Ignore the saved dtype's largest and smallest values: they stand for infinity, as in a mask.
    return bool(((source.abs() > most) & (source.abs() < torch.finfo(source.dtype).max)).any())
