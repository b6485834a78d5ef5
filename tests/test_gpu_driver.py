"""The rules of core/device.py, against the emulator's model of the real driver."""

import json
import math
import os
import threading

import pytest
import torch
import torch.distributed as dist
from jobs import IS_EMULATED, after, has, job, needs_gpu, python, quiet, record, said, signal, since, until, values
from test_gpu_hangs import report_of
from test_gpu_ranks import connect, load_the_data, ones, steps
from torch.nn.parallel import DistributedDataParallel as DDP

import pghardening
from pghardening.core import device
from pghardening.core.tensors import any_nonzero
from pghardening.core.upstream import torch_release
from pghardening.peers import session
from pghardening.steps.samples import Sums, sample
from pghardening.testbed import gpu_programs

if IS_EMULATED:
    import emugpu

pytestmark = [needs_gpu, pytest.mark.skipif(not IS_EMULATED, reason="needs the emulator's counts")]
DTYPES = [getattr(torch, name) for name in (*device.FLOATS, *device.INTEGERS)]


def trainer(rank):
    model, batch = DDP(gpu_programs.model()), gpu_programs.batches(rank, 1)[0]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return lambda count: [gpu_programs.step(model, optimizer, batch) for _ in range(count)]


def counted(act, *names):
    before = emugpu.stats()
    act()
    return {name: emugpu.stats().get(name, 0) - before.get(name, 0) for name in names}


def test_samples_are_right_and_load_no_kernel_whatever_their_dtype_and_shape():
    def body(rank):
        shapes = [(), (1,), (5,), (300,), (40, 50), (0,)]
        on_the_host = [(torch.rand(shape) * 100).to(dtype) for shape in shapes for dtype in DTYPES] * 3
        on_the_host += [each.t()[1:] for each in on_the_host if each.dim() == 2]
        tensors = [
            torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=rank) for each in on_the_host
        ]
        for tensor, source in zip(tensors, on_the_host):
            tensor.copy_(source)
        floats = [each for each in tensors if each.is_floating_point() and each.numel()]
        connect()
        sums, taken = Sums(), []

        def act():
            taken.extend([sample(tensors), sample(tensors[:1]), any_nonzero(tensors)])
            for each in floats:
                sums.add(each)
            sums.send()

        assert counted(act, "kernels.loaded") == {"kernels.loaded": 0}
        until(lambda: taken[0].is_ready and sums.is_ready)
        assert taken[0].read() == [sample([each]).read()[0] for each in on_the_host]
        assert taken[2] == [bool(each.any()) for each in on_the_host]
        expected = [each.cpu().double().sum().item() * (1 + (each.numel() == 1)) for each in floats]
        assert sums.read() == pytest.approx(expected, rel=0.01)

    quiet(body, gpu="nccl")


def test_what_a_step_adds_is_what_the_manual_says(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_CUDA_EVENT_CACHE", "0")  # or torch makes events whenever its watchdog lags
    names = "kernels", "copies", "events.recorded", "events.made", "events.made.timed", "pinned", "kernels.loaded"

    def body(rank):
        train = trainer(rank)
        train(24)  # after which same_data rests
        return counted(lambda: train(8), *names)

    stock, patched = quiet(body, gpu="nccl", mode="off")[0], quiet(body, gpu="nccl")[0]
    added = {name: (patched[name] - stock[name]) / 8 for name in names if patched[name] > stock[name]}
    assert added == {"kernels": 4, "copies": 3, "events.recorded": 7}


def test_a_host_far_ahead_skips_samples_and_accuses_nobody():
    def body(rank):
        train = trainer(rank)
        train(3)
        gpu = session.current.streams.gpu(ones(1).device)
        held = list(iter(gpu.readout, None)) if rank else []
        assert counted(lambda: train(12), "pinned") == {"pinned": 0}
        del held
        train(12)
        return bool(gpu.readout())

    assert quiet(body, gpu="nccl", mode="strict") == [True, True]


def test_a_step_with_more_calls_than_events_is_still_measured():
    def body(rank):
        train, tensor = trainer(rank), ones(1)
        train(3)

        timed_events = session.current.streams.gpu(tensor.device)._events[True]

        def long_steps():
            for _ in range(3):
                for _ in range(700):
                    dist.broadcast(tensor, 0)
                    until(lambda: len(timed_events) > 100)  # a host that outruns the watcher leaves the step untimed
                train(1)

        assert counted(long_steps, "events.made.timed")["events.made.timed"] < 50  # DDP's logger makes some
        until(pghardening.metrics)

    quiet(body, gpu="nccl")


def test_a_slow_device_is_found_without_timed_events_on_one_hardware_queue():
    def body(rank):
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        model, batches = gpu_programs.model(), gpu_programs.batches(rank, 80)
        for each in model.parameters():
            each.register_post_accumulate_grad_hook(lambda own: dist.all_reduce(own.grad))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in batches:
            emugpu.keep_busy(0.02 + 0.1 * rank)
            gpu_programs.step(model, optimizer, batch)
        until(torch.cuda.current_stream().query)
        return emugpu.stats().get("events.made.timed", 0)

    outcomes = job(body, gpu="nccl")
    assert values(outcomes) == [0, 0]
    assert [has(each, r"rank 1 .* is slow", "on its device") for each in said(outcomes)] == [True]


def test_python_and_the_answers_to_peers_go_on_while_the_driver_is_locked():
    def wait_for_the_device(rank):
        load_the_data() if rank else None
        steps(rank, 1)
        torch.cuda.synchronize()

    report = report_of(wait_for_the_device)
    assert has(report, "rank 1 has not made the call", r"rank 0 .*: its CUDA driver has not answered us for \d s")


def test_behind_a_locked_driver_no_device_and_no_network_is_blamed():
    def stuck(rank):
        emugpu.keep_busy(40 * rank)
        steps(rank, 1)
        torch.cuda.synchronize()

    assert has(report_of(stuck), r"waited 1\d s: every rank has launched it, and we can't tell")


def test_an_absent_rank_outranks_a_device_that_may_be_waiting_for_it():
    def act(rank):
        emugpu.keep_busy(30 * (rank == 0))
        load_the_data() if rank == 2 else None
        steps(rank, 1)

    report = report_of(act, 3)
    assert has(report, "s: rank 2 has not made the call", "rank 0 .* is still in earlier work") and "Xid" not in report


def let_the_watchdog_finish():
    """Returns once NCCL's watchdog has no call left to ask the device about. torch 2.16's can't be waited for."""
    torch.cuda.synchronize()
    if torch_release() < (2, 16):
        dist.group.WORLD._wait_for_pending_works()


@pytest.mark.parametrize(("error", "fix", "gpus"), [(214, "the hardware first", 1), (700, "the job's code first", 0)])
def test_a_failed_device_is_the_first_failure_and_is_then_left_alone(error, fix, gpus, tmp_path):
    def fail(rank):
        if rank:
            until(lambda: not session.current.machine.device.heads)
            let_the_watchdog_finish()  # or it would abort
            stream = session.current.streams.current(ones(1).device)
            emugpu.fail(error)
            assert not stream.mark(None, False) and not stream.gpu.readout()

    assert has(report_of(fail, REPORT_DIR=str(tmp_path)), r"rank 1 .* failed first, on its device cuda:1", fix)
    (suspect,) = json.loads(next(tmp_path.glob("failure-*")).read_text())["suspects"]
    assert bool(suspect.get("gpu")) == gpus


def test_a_forked_child_and_a_failed_device_let_the_process_end_well(tmp_path):
    code = """
import os, sys, emugpu, torch, torch.distributed as dist, pghardening
from pghardening.testbed import gpu_programs
torch.cuda.set_device(int(os.environ["RANK"]))
dist.init_process_group("nccl")
gpu_programs.ddp(dist.get_rank())
dist.destroy_process_group()
assert os.waitpid(os.fork() or sys.exit(), 0)[1] == 0
emugpu.fail()
"""
    (tmp_path / "job.py").write_text(code)
    ran = python("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", tmp_path / "job.py")
    assert ran.returncode == 0 and "pghardening[" not in ran.stderr, ran.stderr


def accelerator_graph():
    """No release yet makes one on CUDA, so this has torch's own class over CUDA's native graph."""
    native = torch._C._CUDAGraph()

    class OnCuda(*torch.accelerator.Graph.__bases__):
        def capture_begin(self, **options):
            native.capture_begin(None, "global")

        def capture_end(self):
            native.capture_end()

    kind = type("Graph", (torch.accelerator.Graph, OnCuda), {})
    graph = kind.__new__(kind)
    graph.graph_pool = graph.capture_error_mode = None
    return graph


@pytest.mark.parametrize("kind", ["cuda", pytest.param("accelerator", marks=since(2, 14))])
def test_nothing_touches_the_device_during_another_threads_capture(kind):
    def body(rank):
        connect()
        tensor, stream = ones(2), torch.cuda.Stream()
        let_the_watchdog_finish()
        graph, taken = torch.cuda.CUDAGraph() if kind == "cuda" else accelerator_graph(), []
        other = threading.Thread(target=lambda: taken.append(sample([tensor])))
        with torch.cuda.stream(stream):
            graph.capture_begin()
            tensor.add_(1)
            other.start()
            other.join()
            taken.append(sample([tensor]))
            graph.capture_end()
        return taken, sample([tensor]) is not None

    assert quiet(body, gpu="nccl") == [([None, None], True)] * 2


def test_no_kernel_is_loaded_after_a_late_start_with_a_receive_posted():
    def body(rank):
        message = ones(1)
        for sender in (1, 0):
            (dist.send if rank == sender else dist.recv)(message, 1 - rank)
        posted = None if rank else dist.irecv(message, 1)
        pghardening.enable()
        dist.send(message, 0) if rank else posted.wait()
        dist.all_reduce(message)
        return has(record("first_nan").reason, "nothing on cuda:. is sampled")

    assert quiet(body, gpu="nccl", bare=(0, 1)) == [True, True]


def test_a_blocking_message_is_complete_only_once_its_wait_has_passed():
    """Before torch 2.7 every blocking call is like this: it runs on NCCL's own stream."""

    def body(rank):
        message = ones(1)
        for turn in range(2):
            if rank and turn:
                after("looked")
            dist.send(message, 0) if rank else dist.recv(message, 1)
        if not rank:
            channel = session.current.machine.calls.last.channel
            until(
                lambda: any(
                    head.entry and head.entry.position for head, _ in session.current.machine.device.heads.values()
                )
            )
            completed = channel.log.completed
            signal("looked")
            return completed
        return 1

    assert quiet(body, gpu="nccl") == [1, 1]


def test_a_nan_is_traced_to_a_reduction_on_a_stream_that_lags():
    def body(rank):
        model, side = gpu_programs.model(), torch.cuda.Stream()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        gradient = torch.full((4,), math.nan if rank else 1.0, device="cuda")
        poison = torch.full_like(model[0].weight, math.nan)
        connect()
        for step, batch in enumerate(gpu_programs.batches(rank, 3)):
            model(batch).sum().backward()
            if step == 2:
                model[0].weight.grad.copy_(poison)
                with torch.cuda.stream(side):
                    emugpu.keep_busy(0.3)
                    dist.all_reduce(gradient)
            optimizer.step()
        torch.cuda.synchronize()

    assert has(said(job(body, gpu="nccl")), "began on rank 1")


def test_a_long_queue_on_another_stream_is_no_stall():
    def body(rank):
        from torch.distributed._functional_collectives import all_reduce, wait_tensor

        first, second, tensors = dist.group.WORLD, dist.new_group(), [ones(2), ones(2)]
        for seconds in (0, 3):
            with torch.cuda.stream(torch.cuda.Stream()):
                emugpu.keep_busy(seconds)
                earlier = all_reduce(tensors[0], "sum", first)
            later = all_reduce(tensors[1], "sum", second)
            wait_tensor(earlier), wait_tensor(later)
            until(torch.cuda.current_stream().query)

    quiet(body, gpu="nccl", env={"STALL_SECONDS": "1.5"})


def test_a_long_queue_before_a_call_on_gloo_is_no_stall():
    def body(rank):
        tensor = ones(2)
        emugpu.keep_busy(3)
        dist.all_reduce(tensor)

    quiet(body, gpu="gloo", env={"STALL_SECONDS": "1.5"})


def test_threads_that_make_their_first_calls_together_prepare_the_gpu_once():
    def body(rank):
        def first_call():  # only its first step, since two real calls in any order could deadlock
            torch.cuda.set_device(rank)
            together.wait()
            session.current.streams.current(torch.device("cuda", rank))

        together = threading.Barrier(2)
        threads = [threading.Thread(target=first_call) for _ in range(2)]
        return counted(lambda: [[each.start() for each in threads], [each.join() for each in threads]], "pinned")

    assert quiet(body, gpu="nccl") == [{"pinned": 1}] * 2
