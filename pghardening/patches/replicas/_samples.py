"""Digests of parameters, from a few elements of each, so that the cost does not grow with their size."""

from __future__ import annotations

import zlib
from array import array
from itertools import accumulate
from typing import Any, Sequence

from ...core.upstream import torch

_ELEMENTS = 64


def can_sample(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    is_real = is_plain and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    return is_real and tensor.device.type in ("cpu", "cuda")


def _spread(tensor: Any) -> Any:
    """A view of elements from all over it."""
    count = tensor.numel()
    if count and not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        while not tensor.is_contiguous():
            tensor = tensor[0]
        count = tensor.numel()
    step = (count // _ELEMENTS - 1) | 1 if count > 2 * _ELEMENTS else 1  # odd, so as not to stay in one column
    return tensor.as_strided((min(count // step, _ELEMENTS),), (step,))


class Sample:
    """On CUDA it is copied to the host in the background, and read at a later step."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        with torch.no_grad():
            parts = [_spread(each) for each in tensors]
            joined = torch.cat(parts).nan_to_num_()  # NaNs may differ in their bits
        self._ends = list(accumulate(each.numel() for each in parts))
        self._values, self._copied = joined.to("cpu", non_blocking=True), None
        if joined.is_cuda:
            self._copied = torch.cuda.current_stream(joined.device).record_event()

    @property
    def is_ready(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def digests(self) -> list[int]:
        values = array("d", self._values.tolist())
        return [zlib.crc32(values[start:end]) for start, end in zip([0, *self._ends], self._ends)]
