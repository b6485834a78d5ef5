"""Digests that are equal on two ranks whenever the values are, whatever their layout or their order in memory."""

from __future__ import annotations

import io
import struct
import zlib
from collections import UserDict
from typing import Any, Sequence

from ..core.tensors import is_plain, items, local
from ..core.upstream import torch

_WHOLE_BYTES = 8192  # tensors up to this size are read whole; a random generator's state fits
_SAMPLES = 128
_ITEMS = 1024


def digests(values: Sequence[Any]) -> list[int]:
    """Returns a digest of each value, or 0 if it can't be compared."""
    tensors = {at: local(each) for at, each in enumerate(values) if _is_readable(each)}
    samples = _on_the_host({at: _sample(tensor) for at, tensor in tensors.items()})
    found = []
    for at, value in enumerate(values):
        if at in tensors:
            found.append(_of_sample(samples[at], tensors[at].shape))
        else:
            found.append(_digest(value))
    return found


def _on_the_host(samples: dict[int, Any]) -> dict[int, Any]:
    """Copies those of one device and dtype together, since each copy waits for the device."""
    alike: dict[Any, list[int]] = {}
    for at, sample in samples.items():
        alike.setdefault((sample.device, sample.dtype), []).append(at)
    copies: dict[int, Any] = {}
    for places in alike.values():
        joined = torch.cat([samples[at].flatten() for at in places]).cpu()
        copies.update(zip(places, joined.split([samples[at].numel() for at in places])))
    return copies


def _is_readable(value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and is_plain(local(value))
    return is_tensor and "float4" not in str(value.dtype) and "bits" not in str(value.dtype)


def _digest(value: Any, depth: int = 0) -> int:
    """Returns a digest of the value's contents. Pickling won't do, since equal objects can have different pickles."""
    if isinstance(value, torch.Tensor):
        return digests([value])[0] if _is_readable(value) else 0
    if isinstance(value, io.BytesIO):
        value = value.getvalue()
    if isinstance(value, (bytes, bytearray)):
        return zlib.crc32(value[:: len(value) // 2**20 + 1], 1)
    if type(value).__module__ == "numpy" and hasattr(value, "flat"):
        value = value.flat[:: value.size // _ITEMS + 1].tolist()
    if value is None or isinstance(value, (str, int, float)):
        plain = int(value) if isinstance(value, float) and value.is_integer() else value
        return zlib.crc32(ascii(plain).encode(), 1)
    if depth > 4:
        return 0
    if issubclass(type(value), (list, tuple)):
        members = items(value, slice(None))
        parts = [_digest(each, depth + 1) for each in members[:: len(members) // _ITEMS + 1] + members[-1:]]
    else:
        members = _unordered_members(value)
        parts = sorted(_digest(each, depth + 1) for each in members) if len(members) <= _ITEMS else [0]
    return zlib.crc32(struct.pack(f"<{len(parts)}I", *parts), len(members) + 1) if all(parts) else 0


def _unordered_members(value: Any) -> list[Any]:
    """Returns a dict's items or a set's members, through no method of a subclass. Anything else has no digest."""
    if issubclass(type(value), UserDict):
        value = vars(value).get("data")
    if issubclass(type(value), dict):
        return list(dict.items(value))
    if type(value) in (set, frozenset):
        return list(value)
    return [NotImplemented]


def _sample(tensor: Any) -> Any:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    # take() doesn't support the rarer dtypes.
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        tensor = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    count = tensor.numel()
    if count * tensor.element_size() <= _WHOLE_BYTES:
        return tensor
    # Take the last element, the first, and others spread by the golden ratio, so that they line up with no row length.
    places = torch.arange(-1, _SAMPLES, device=tensor.device).mul_(int(count * 0.6180339887498949) | 1)
    return tensor.take(places.clamp_(min=-1).remainder_(count))


def _of_sample(sample: Any, shape: Any) -> int:
    if sample.is_floating_point():
        sample = (sample.double() + 0.0).nan_to_num_()  # makes -0.0 equal to 0.0, and all NaNs equal
    values = sample.flatten().tolist()
    packed = struct.pack(f"<{len(values)}{'d' if sample.is_floating_point() else 'q'}", *values)
    return zlib.crc32(packed, zlib.crc32(repr(tuple(shape)).encode()))
