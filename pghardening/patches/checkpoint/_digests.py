"""Digests that are equal on two ranks whenever the values are, whatever their layout or their order in memory."""

from __future__ import annotations

import io
import struct
import zlib
from functools import lru_cache
from typing import Any, Mapping

from ...core.upstream import torch
from ._upstream import is_plain, local

_WHOLE_BYTES = 8192  # a generator's state fits
_SAMPLES = 128
_ITEMS = 1024


def digest(value: Any, depth: int = 0) -> int:
    """0 for what we can't compare. Pickles won't do: those of equal objects differ."""
    if isinstance(value, torch.Tensor):
        return _tensor(local(value)) if is_plain(local(value)) else 0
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
    if isinstance(value, (list, tuple)):
        parts = [digest(each, depth + 1) for each in (*value[:: len(value) // _ITEMS + 1], *value[-1:])]
    elif isinstance(value, (Mapping, set, frozenset)) and len(value) <= _ITEMS:
        parts = sorted(digest(each, depth + 1) for each in (value.items() if isinstance(value, Mapping) else value))
    else:
        return 0
    return zlib.crc32(struct.pack(f"<{len(parts)}I", *parts), len(value) + 1)


@lru_cache(maxsize=256)
def _places(count: int) -> Any:
    """Spread by the golden ratio, which falls in step with no row length."""
    places = [0, count - 1, *(int(at * 0.6180339887498949 % 1 * count) for at in range(_SAMPLES))]
    return torch.tensor(places, device="cpu")


def _tensor(tensor: Any) -> int:
    if "float4" in str(tensor.dtype) or "bits" in str(tensor.dtype):
        return 0
    shape = zlib.crc32(repr(tuple(tensor.shape)).encode())
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or tensor.element_size() == 1:  # take() lacks the rarer types
        tensor = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    if tensor.numel() * tensor.element_size() > _WHOLE_BYTES:
        tensor = tensor.take(_places(tensor.numel()).to(tensor.device))
    tensor = tensor.cpu()
    if tensor.is_floating_point():
        tensor = (tensor.double() + 0.0).nan_to_num_()  # one zero, and one NaN
    values = tensor.flatten().tolist()
    return zlib.crc32(struct.pack(f"<{len(values)}{'d' if tensor.is_floating_point() else 'q'}", *values), shape)
