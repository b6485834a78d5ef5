"""Follows how far the device has come, by a *marker* (a CUDA event) before and after each launch and each wait.

The job's threads only record events, and our own thread only queries them. Nothing here waits for the device.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Callable, Hashable, Iterator

from ..core import text
from ..core.guards import Invocation
from ..core.upstream import torch
from .protocol.channel import Entry
from .protocol.state import Marker, StreamProgress

_MOST_MARKERS = 4096  # per stream; a host blocks once it is about 1,000 launches ahead
_MOST_STREAMS = _MOST_STEPS = 256
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

_capture_lock = threading.Lock()  # so that no capture begins between our look at `_captures` and our query
_captures: set[int] = set()  # the ids of the CUDA graphs that are being captured


def on_capture_begin(invocation: Invocation) -> Iterator[None]:
    with _capture_lock:
        _captures.add(id(invocation["self"]))
    yield
    if invocation.error:
        _captures.discard(id(invocation["self"]))


def on_capture_end(invocation: Invocation) -> Iterator[None]:
    yield
    _captures.discard(id(invocation["self"]))


def is_capturing() -> bool:
    """Whether this thread's CUDA stream is recording a graph."""
    return bool(torch.cuda.is_initialized() and torch._C._cuda_isCurrentStreamCapturing())


def _allow_queries_during_captures() -> None:
    """Lets this thread query events while another library captures a graph. ROCm has no such driver or mode."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


@lru_cache(maxsize=None)
def describe(device: Any) -> str:
    """Returns the device's name with its UUID, since its index depends on which devices the process can see."""
    uuid = getattr(getattr(torch, device.type).get_device_properties(device), "uuid", None)
    return text.printable(f"{device} ({'GPU-' * (device.type == 'cuda')}{uuid})" if uuid else str(device))


@lru_cache(maxsize=None)
def _stream_getter(device: Any) -> Callable[[], Hashable]:
    return partial(getattr(torch._C, f"_{device.type}_getCurrentStream"), device.index)


class Stream:
    def __init__(self, device: Any) -> None:
        self.device, self._module = device, getattr(torch, device.type)
        self.handle = self._module.current_stream(device)
        self._record = self._module.Event.__base__.record  # the C++ method, without torch's Python wrapper
        self.markers: deque[Marker] = deque(maxlen=_MOST_MARKERS)
        self._spare_events: deque[Any] = deque(maxlen=_MOST_MARKERS)
        self.has_work = False  # at the last poll, the stream was busy with its own work and not waiting for a call
        self.timing: list[Marker] | None = None  # the markers of the current step so far, if it is timed
        self._timed_steps: deque[tuple[Any, list[Marker]]] = deque(maxlen=_MOST_STEPS)

    def mark(self, entry: Entry | None, is_end: bool) -> None:
        timing = self.timing
        try:
            if timing is None:
                event = self._spare_events.pop() if self._spare_events else self._module.Event()
            else:
                event = self._module.Event(enable_timing=True)
                event.is_timed = True
            self._record(event, self.handle)
        except (RuntimeError, IndexError):  # the device has failed; leave that to the job's own call to report
            return
        self.markers.append((entry, is_end, event))
        if timing is not None:
            timing.append((entry, is_end, event))
            self.timing = timing if len(timing) < _MOST_MARKERS else None

    def end_step(self, step: Any, times_the_next: bool) -> None:
        was_timed = bool(self.timing)
        timing = self.timing = self.timing or []
        self.mark(None, False)
        if was_timed:
            self._timed_steps.append((step, timing))
        self.timing = timing[-1:] if times_the_next else None

    def read_steps(self) -> list[tuple[Any, float, float]]:
        """Returns each timed step that the device has finished, as (step, total seconds, seconds spent waiting)."""
        found = []
        with _capture_lock, suppress(RuntimeError):  # the device has failed
            while self._timed_steps and not _captures and self._is_done(self._timed_steps[0][1][-1]):
                step, markers = self._timed_steps.popleft()
                pairs = [(before[2], end[2]) for before, end in zip(markers, markers[1:]) if end[1]]
                waited = sum(before.elapsed_time(end) for before, end in pairs)
                found.append((step, markers[0][2].elapsed_time(markers[-1][2]) / 1000, waited / 1000))
        return found

    def _is_done(self, marker: Marker) -> bool:
        with self._module.device(self.device):  # or this thread would open a context on the first GPU
            return bool(marker[2].query())

    def poll(self) -> StreamProgress:
        """Returns the passed and the pending markers. The device passes them in order, so a binary search suffices."""
        markers = list(self.markers)
        passed, first_pending = 0, len(markers)
        while passed < first_pending:
            middle = first_pending - 1 if first_pending == len(markers) else (passed + first_pending) // 2
            passed, first_pending = (middle + 1, first_pending) if self._is_done(markers[middle]) else (passed, middle)
        for marker in markers[:passed]:
            # A full queue may have dropped this marker already. A timed event is not reused, as it may be unread.
            if self.markers[0] is marker and not hasattr(self.markers.popleft()[2], "is_timed"):
                self._spare_events.append(marker[2])
        self.has_work = passed < len(markers) and not markers[passed][1]
        return StreamProgress(markers[:passed], markers[passed:])


class Streams:
    """The streams on which this rank has launched calls."""

    def __init__(self) -> None:
        self._streams: dict[Hashable, Stream] = {}
        self._is_relaxed = False

    @staticmethod
    def can_follow(device: Any) -> bool:
        return hasattr(torch._C, f"_{device.type}_getCurrentStream")

    def current(self, device: Any) -> Stream | None:
        """Returns this thread's current stream on the device. The caller has ruled out a graph capture."""
        if _captures:
            return None
        key = _stream_getter(device)()
        stream = self._streams.get(key)
        if not stream and len(self._streams) < _MOST_STREAMS:
            stream = self._streams[key] = Stream(device)
        return stream

    @property
    def devices(self) -> list[Any]:
        return list(dict.fromkeys(each.device for each in list(self._streams.values())))

    def poll(self) -> dict[Hashable, StreamProgress]:
        """Returns each stream's progress, or raises a failed device's error. Only our own thread calls this."""
        if self._streams and not self._is_relaxed:
            self._is_relaxed = True
            _allow_queries_during_captures()
        with _capture_lock:  # a query would spoil a capture
            return {} if _captures else {key: each.poll() for key, each in list(self._streams.items())}

    def clear(self) -> None:
        self._streams.clear()
