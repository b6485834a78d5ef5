"""The one module that touches a GPU. docs/gpu.md gives its rules, with their reasons.

Each GPU gets a fixed *arena* of memory and a fixed pool of events, which are never freed. The job's threads only queue
work, and the *watcher* (peers/streams.py) alone asks for results. CUDA's runtime is called through ctypes, which lets
go of the interpreter lock.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections import deque
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p
from functools import lru_cache
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence
from weakref import ref

from . import text
from .limits import LIMITS
from .upstream import torch

if TYPE_CHECKING:
    from torch import Tensor
    from torch import device as Device

BLOCK_BYTES = 32 << 10
ARENA_BYTES = 256 * BLOCK_BYTES  # on the GPU, and as much again in pinned memory
FLOATS = "float32", "bfloat16", "float16", "float64"
INTEGERS = "int64", "int32", "uint8"
_EVENTS = 2048
_TIMED_EVENTS = 1024
_EVENTS_A_CALL = 256  # each time that so many more are in use, the watcher is called to take some back
_SCRATCH_BYTES = 64  # at the start of each block, for kernels to read

# CUDA's own constants
_NOT_READY = 600
_DISABLE_TIMING = 2
_DEVICE_TO_HOST = 2
_RELAXED_CAPTURE_MODE = 2
_FATAL_ERRORS = {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 999}  # each ends the context

attention = threading.Event()  # wakes the watcher
captures: set[int] = set()  # the ids of the graphs that any thread is known to be capturing


class Event(NamedTuple):
    handle: c_void_p
    is_timed: bool


class Peak(NamedTuple):
    size: int  # the most bytes that torch had allocated on one GPU
    step: int  # by the end of that step


class Stopped(Exception):
    """The GPU may no longer be touched."""


@lru_cache(maxsize=None)
def _runtime() -> Any:
    """Returns the CUDA runtime that torch has loaded, or None if it is out of reach, as on ROCm."""
    if os.name != "posix" or not torch.version.cuda:
        return None
    process = ctypes.CDLL(None)
    if not hasattr(process, "cudaEventQuery"):
        return None
    process.cudaGetErrorString.restype = ctypes.c_char_p
    return process


class Gpu:
    """What we keep on one GPU."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.name = _describe(device)
        self.model = text.printable(torch.cuda.get_device_properties(device).name)
        self.is_stopped = False
        self.error = ""  # of the call of ours that has failed, if any
        self.has_failed = False  # that error was the device's own
        self.has_kernels = False
        # Timed events are reported to end all overlap on a single hardware queue: pytorch#143890.
        self.may_time = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() != "1"
        self.arena: dict[Any, Any] = {}  # a tensor over all of it, by dtype
        self._memory = c_void_p()
        self._pinned = c_void_p()
        self._runtime = _runtime()
        self._index: int = device.index
        self._events: dict[bool, deque[Event]] = {False: deque(), True: deque()}  # by whether they are timed
        self._blocks = deque(range(0, ARENA_BYTES, BLOCK_BYTES))  # the offsets of the free ones
        self._unsent: dict[int, ref[Readout]] = {}  # by block
        self._sent: deque[tuple[Event, Readout]] = deque()

    @property
    def is_usable(self) -> bool:
        return not (self.is_stopped or captures)

    def _check(self, status: int) -> None:
        if status:
            self._runtime.cudaGetLastError()  # or torch would take it for the error of its next kernel
            self.is_stopped = True
            self.error = f"CUDA error: {self._runtime.cudaGetErrorString(status).decode()}"
            self.has_failed = status in _FATAL_ERRORS
            raise Stopped

    # On the job's threads

    def allocate(self) -> None:
        """Takes memory from CUDA itself, so that it is in none of torch's pools, and torch never frees it."""
        with torch.cuda.device(self._index):
            self._check(self._runtime.cudaMalloc(byref(self._memory), c_size_t(ARENA_BYTES)))
            self._check(self._runtime.cudaHostAlloc(byref(self._pinned), c_size_t(ARENA_BYTES), 0))
            for is_timed in [False] * _EVENTS + [True] * (_TIMED_EVENTS if self.may_time else 0):
                handle = c_void_p()
                self._check(self._runtime.cudaEventCreateWithFlags(byref(handle), 0 if is_timed else _DISABLE_TIMING))
                self._events[is_timed].append(Event(handle, is_timed))

    def load_kernels(self) -> None:
        """Launches each of our kernels once. A first launch waits for the whole GPU, and so for any call in flight."""
        with unobserved(), torch.inference_mode(False):
            storage = torch._C._construct_storage_from_data_pointer(self._memory.value, self.device, ARENA_BYTES)
            dtypes = [getattr(torch, name) for name in (*FLOATS, *INTEGERS, "bool")]
            self.arena = {each: torch.empty(0, dtype=each, device=self.device).set_(storage) for each in dtypes}
            self.has_kernels = True
            readout = Readout(self, self._blocks.popleft())
            for dtype in dtypes:
                scratch = readout.scratch(dtype)
                readout.add_elements([scratch])
                if dtype.is_floating_point:
                    readout.add_magnitude(scratch)
                torch.any(scratch, out=readout.reserve(torch.bool, 1)[0])
            readout.send()

    def current_stream(self) -> int:
        return int(torch._C._cuda_getCurrentRawStream(self._index))

    def record(self, stream: c_void_p, is_timed: bool = False) -> Event | None:
        """Queues an event on the stream, unless all are in use. The watcher gives it back with `release`."""
        try:
            pool = self._events[is_timed]
            event = pool.popleft()
            self._queue(self._runtime.cudaEventRecord, event.handle, stream)
        except (IndexError, Stopped):
            return None
        if not len(pool) % _EVENTS_A_CALL:
            attention.set()
        return event

    def _queue(self, function: Any, *arguments: Any) -> None:
        if self.is_stopped:
            raise Stopped
        if torch._C._cuda_getDevice() == self._index:
            self._check(function(*arguments))
        else:
            with torch.cuda.device(self._index):
                self._check(function(*arguments))

    def readout(self) -> Readout | None:
        """Returns an empty block of the arena, unless all are in use."""
        if not (self.has_kernels and self.is_usable) or is_capturing():
            return None
        if not self._blocks:
            self._take_back_dropped_blocks()
        try:
            readout = Readout(self, self._blocks.popleft())
        except IndexError:
            attention.set()
            return None
        self._unsent[readout.block] = ref(readout)
        return readout

    def _take_back_dropped_blocks(self) -> None:
        for block, owner in list(self._unsent.items()):
            if owner() is None and self._unsent.pop(block, None) is not None:
                self._blocks.append(block)

    def send(self, readout: Readout) -> bool:
        if not self.is_usable or is_capturing():
            return False
        stream = c_void_p(readout.stream)
        target = _offset(self._pinned, readout.block)
        source = _offset(self._memory, readout.block)
        try:
            self._queue(self._runtime.cudaMemcpyAsync, target, source, c_size_t(readout.size), _DEVICE_TO_HOST, stream)
        except Stopped:
            return False
        event = self.record(stream)
        if event:
            self._unsent.pop(readout.block, None)
            self._sent.append((event, readout))
        return bool(event)

    # On the watcher's thread. Each of these may raise Stopped.

    def _ask(self, function: Any, *arguments: Any) -> bool:
        if not self.is_usable:
            raise Stopped
        status = function(*arguments)
        if status != _NOT_READY:
            self._check(status)
        return not status

    def enter(self) -> None:
        """Keeps this thread from opening a context on the first GPU, and from spoiling a capture that we can't see."""
        self._ask(self._runtime.cudaSetDevice, self._index)  # first, since any other call would open that context
        self._ask(self._runtime.cudaThreadExchangeStreamCaptureMode, byref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))

    def has_happened(self, event: Event) -> bool:
        return self._ask(self._runtime.cudaEventQuery, event.handle)

    def seconds_between(self, first: Event, second: Event) -> float:
        milliseconds = ctypes.c_float()
        self._ask(self._runtime.cudaEventElapsedTime, byref(milliseconds), first.handle, second.handle)
        return milliseconds.value / 1000

    def release(self, event: Event) -> None:
        self._events[event.is_timed].append(event)

    def collect(self) -> None:
        """Hands each readout that has reached the host its bytes, and frees its block."""
        while self._sent and self.has_happened(self._sent[0][0]):
            event, readout = self._sent.popleft()
            readout.data = bytearray(ctypes.string_at(_offset(self._pinned, readout.block), readout.size))
            self.release(event)
            self._blocks.append(readout.block)


class Readout:
    """A block of the arena. Kernels fill it with numbers, and `send` copies those to the host in the background."""

    def __init__(self, gpu: Gpu, block: int) -> None:
        self.gpu = gpu
        self.block = block
        self.stream = gpu.current_stream()  # on which all its kernels must be launched
        self.size = _SCRATCH_BYTES
        self.data: bytearray | None = None  # once it has arrived
        self._parts: list[tuple[Any, int, int]] = []  # each with its dtype, its first byte and its length

    def has_room(self, size: int) -> bool:
        return self.size + size + 24 <= BLOCK_BYTES  # with the alignment, and the scratch elements of a gather

    def scratch(self, dtype: Any) -> Any:
        return self.gpu.arena[dtype].as_strided((2,), (2,), self.block // dtype.itemsize)

    def reserve(self, dtype: Any, count: int) -> Any:
        start = -(-self.size // 8) * 8
        self.size = start + count * dtype.itemsize
        return self.gpu.arena[dtype].as_strided((count,), (1,), (self.block + start) // dtype.itemsize)

    def add_elements(self, views: Sequence[Tensor]) -> None:
        """Gathers these flat views of one dtype, with one kernel for up to 63."""
        dtype = views[0].dtype
        count = sum(map(len, views))
        # One strided input makes torch choose the same kernel, whatever the others are.
        torch.cat([*views, self.scratch(dtype)], out=self.reserve(dtype, count + 2))
        self._parts.append((dtype, self.size - (count + 2) * dtype.itemsize, count))

    def add_magnitude(self, tensor: Tensor) -> None:
        """Sums the absolute values of a floating-point tensor, with one kernel."""
        dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
        torch.linalg.vector_norm(_at_least_two(tensor), 1, dtype=dtype, out=self.reserve(dtype, 1)[0])
        self._parts.append((dtype, self.size - dtype.itemsize, 1))

    def send(self) -> bool:
        return self.gpu.send(self)

    def read(self) -> list[float]:
        """Returns all the numbers that were added. Call it only once `data` is there."""
        parts = [torch.frombuffer(self.data, dtype=dtype, offset=at, count=count) for dtype, at, count in self._parts]
        return [number for part in parts for number in part.tolist()]


def _at_least_two(tensor: Tensor) -> Any:
    """torch reduces a single element with other kernels, which we have not loaded."""
    return tensor.reshape(1).expand(2) if tensor.numel() == 1 else tensor


def _offset(address: c_void_p, by: int) -> c_void_p:
    return c_void_p((address.value or 0) + by)


def _describe(device: Device) -> str:
    """Returns the GPU's name with its UUID, since its index depends on which GPUs the process can see."""
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
    return text.printable(f"{device} (GPU-{uuid})" if uuid else str(device))


class _Process:
    def __init__(self) -> None:
        self.gpus: dict[Any, Gpu] = {}
        self.may_have_calls_in_flight = False  # that came before we could load our kernels
        self.is_ending = False
        self.peak = Peak(0, 0)
        self.peak_is_due = 0.0


_process = _Process()


def prepare(device: Device) -> Gpu | None:
    """Returns the GPU, set up at the first call, for which the caller lets one thread in at a time.

    Returns None for another kind of device, or if it can't be set up now.
    """
    if device in _process.gpus:
        return _process.gpus[device]
    if device.type != "cuda" or not _runtime() or _process.is_ending:
        return None
    if captures or is_capturing():
        return None
    gpu = Gpu(device)
    try:
        gpu.allocate()
        if not _process.may_have_calls_in_flight and hasattr(torch._C, "_construct_storage_from_data_pointer"):
            gpu.load_kernels()
    except Stopped:
        pass
    return _process.gpus.setdefault(device, gpu)


def note_unseen_calls() -> None:
    """Notes that calls may be in flight on a GPU that is not prepared yet, so that it gets no kernels of ours."""
    _process.may_have_calls_in_flight = True


def hardware() -> dict[str, str]:
    """Returns the GPU's model and the driver's release, without asking the driver."""
    found = {"GPU": ", ".join(sorted({each.model for each in list(_process.gpus.values())}))}
    with suppress(OSError), open("/sys/module/nvidia/version") as file:
        found["NVIDIA driver"] = text.printable(file.read())
    return found


def nccl_release() -> str:
    return ".".join(map(str, torch.cuda.nccl.version())) if hasattr(torch._C, "_nccl_version") else ""


def peak_bytes(index: int) -> int:
    """Returns the most that torch has allocated on that GPU. 0 if its allocator would have to ask the driver.

    It is for the job's own threads: it waits for the allocator's lock with the interpreter lock held.
    """
    if not torch.cuda.is_initialized():
        return 0
    if hasattr(torch.cuda, "get_allocator_backend") and torch.cuda.get_allocator_backend() != "native":
        return 0
    return int(torch.cuda.memory_stats_as_nested_dict(index)["allocated_bytes"]["all"]["peak"])


def note_the_peak(step: int) -> None:
    if _process.gpus and monotonic() >= _process.peak_is_due:
        _process.peak_is_due = monotonic() + LIMITS.peak
        usable = [each for each in list(_process.gpus.values()) if each.is_usable]
        _process.peak = Peak(max((peak_bytes(each.device.index) for each in usable), default=0), step)


def noted_peak() -> Peak:
    """Any thread may ask."""
    return _process.peak


def contexts() -> list[int]:
    """Returns the GPUs on which this process has a context. Nothing may wait for the thread that asks."""
    is_stopped = _process.is_ending or any(each.is_stopped for each in list(_process.gpus.values()))
    if is_stopped or not torch.cuda.is_initialized() or not _runtime():
        return []
    driver = ctypes.CDLL("libcuda.so.1")
    return [index for index in range(count()) if _is_active(driver, index)]


def _is_active(driver: Any, index: int) -> bool:
    is_active = ctypes.c_int()
    driver.cuDevicePrimaryCtxGetState(index, byref(ctypes.c_uint()), byref(is_active))
    return bool(is_active.value)


def has_tensors() -> bool:
    return bool(torch.cuda.is_initialized() and any(map(torch.cuda.memory_reserved, range(count()))))


def stop(is_ending: bool = False) -> None:
    _process.is_ending |= is_ending
    for gpu in list(_process.gpus.values()):
        gpu.is_stopped = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=stop)


class unobserved:
    """Hides our operators from the job's modes, autocast and autograd. It is entered several times in each step."""

    def __enter__(self) -> None:
        native = torch._C
        self._guards = native._DisableTorchDispatch(), native.DisableTorchFunction(), native._DisableAutocast()
        for guard in self._guards:
            guard.__enter__()
        self._was_recording = native.is_grad_enabled()
        native._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        torch._C._set_grad_enabled(self._was_recording)
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


# What is asked on the job's own threads, of any kind of device


def is_capturing() -> bool:
    """Whether this thread's stream is recording a graph, or has failed. Either way we must leave it alone."""
    try:
        return bool(torch.cuda.is_initialized() and torch._C._cuda_isCurrentStreamCapturing())
    except RuntimeError:
        return True


def current_index() -> int | None:
    return int(torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def count() -> int:
    return int(torch.cuda.device_count())


def lacks_a_context(index: int) -> bool:
    return hasattr(torch._C, "_cuda_hasPrimaryContext") and not torch._C._cuda_hasPrimaryContext(index)


def any_nonzero(tensors: Sequence[Tensor]) -> list[bool]:
    """Returns whether each of these tensors, none empty, holds a value other than zero. It waits for their device."""
    flags = torch.empty(len(tensors), dtype=torch.bool, device=tensors[0].device)
    for tensor, flag in zip(tensors, flags):
        torch.any(_at_least_two(tensor), out=flag)
    return list(flags.tolist())


def hand_over(device: Device, tensors: Sequence[Tensor], written: Any) -> Any:
    """Makes the current stream wait for a write to these tensors. Returns its event, which the first call records."""
    stream = torch.cuda.current_stream(device)
    for tensor in tensors:
        tensor.record_stream(stream)
    written = written or stream.record_event()
    stream.wait_event(written)
    return written
