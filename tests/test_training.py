"""Slow ranks and the first NaN, on Gloo and on NCCL."""

import _thread
import gc
import json
import math
import signal
import time
from functools import partial
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from jobs import (
    IS_EMULATED,
    alone,
    has,
    is_logged,
    job,
    keep_the_device_busy,
    needs,
    needs_gpu,
    quiet,
    record,
    refused,
    said,
    since,
    until,
    values,
)
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

import pghardening
from pghardening.cli import inspect
from pghardening.core.limits import LIMITS
from pghardening.patches.training import slow_ranks
from pghardening.peers import session
from pghardening.steps import timing
from pghardening.steps.collection_clock import CollectionClock
from pghardening.steps.samples import Sums

pytestmark = since(2, 4)


def net(device="cpu"):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1)).to(device)


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(model[0].weight.device.type, (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def by_hand(model):
    def average(*_):
        for each in model.parameters():
            dist.all_reduce(each.grad.div_(dist.get_world_size()))

    model.before_step = average
    return model


def train(model, batches, loss_of=lambda output, step: output.square().mean(), kind=torch.optim.SGD):
    optimizer = kind(model.parameters(), lr=0.01)
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        loss_of(model(batch), step).backward()
        if getattr(model, "before_step", lambda: None)() is not False:
            optimizer.step()
    return [getattr(each, "_local_tensor", each).tolist() for each in model.parameters()]


def batches(count=8, bad_at=None, work=lambda step: None, device="cpu"):
    every = torch.randn(count, 3, 4, generator=torch.Generator().manual_seed(dist.get_rank())).to(device)
    for step in range(count):
        work(step)
        yield every[step] * (math.nan if step == bad_at else 1)


WRAPPERS = [DDP, by_hand, pytest.param(sharded, marks=since(2, 13))]


# The first NaN


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_broken_sample_is_traced_to_its_rank_and_no_number_changes(wrap, tmp_path):
    def body(rank):
        return str(train(wrap(net()), batches(bad_at=4 if rank == 2 else None)))

    outcomes = job(body, world=3, env={"REPORT_DIR": str(tmp_path)})
    assert values(outcomes) == quiet(body, world=3, mode="off") and "nan" in outcomes[0].value
    facts = r"since step 5, first seen in `0\.weight`", r"began on rank 2 \(", "loss was already", "test_training.py"
    assert [has(each, *facts) for each in said(outcomes)] == [True], said(outcomes)
    assert [each["rank"] for each in json.loads(next(tmp_path.glob("nan-*")).read_text())["suspects"]] == [2]


def test_a_finite_loss_with_bad_gradients_in_the_last_step_and_strict():
    def body(rank):
        def distance(output, step):
            return (output - (output.detach() if (rank, step) == (0, 7) else 1)).square().sum().sqrt()

        train(DDP(net()), batches(), distance)

    assert has(said(job(body)), "began on rank 0", "step 8 the loss was finite, but not its gradients")
    refused(body, "first_nan", "began on rank 0", mode="strict")


def test_float16_values_count_as_finite_only_if_all_are():
    parts = [[60000.0] * 4, [1.0, -math.inf], [1.0, math.inf], [math.nan, 1.0]]
    sums = Sums()
    for each in parts:
        sums.add(torch.tensor(each, dtype=torch.float16))
    assert list(map(math.isfinite, sums.read())) == [True, False, False, False]


def test_all_ranks_at_once_and_an_optimizer_that_makes_it():
    def without_epsilon(rank):
        train(
            DDP(net()), batches(), lambda output, step: 0 * output.sum(), lambda *a, lr: torch.optim.Adam(*a, lr, eps=0)
        )

    at_once = said(job(lambda rank: train(DDP(net()), batches(bad_at=3))))
    assert [has(each, "all ranks at once", "can't name one") for each in at_once] == [True]
    assert has(said(job(without_epsilon)), "since step 1", "No rank's loss or gradients were bad")


def test_a_job_that_raises_at_its_nan_is_still_told_where_it_began():
    def body(rank):
        def checked(output, step):
            assert step <= 3 or output.isfinite().all()
            return output.sum()

        try:
            train(DDP(net()), batches(bad_at=3 if rank else None), checked)
        finally:
            dist.destroy_process_group()

    assert has(said(job(body)), "began on rank 1")


def test_a_nan_is_traced_in_a_part_that_is_trained_only_later():
    def body(rank):
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step, batch in enumerate(batches(bad_at=7 if rank else None)):
            model[0].requires_grad_(step < 4), model[2].requires_grad_(step >= 4)
            optimizer.zero_grad()
            model(batch).sum().backward()
            [dist.all_reduce(each.grad) for each in model.parameters() if each.requires_grad]
            optimizer.step()

    assert has(said(job(body)), "since step 8", "began on rank 1")


def test_steps_are_counted_on_after_a_job_has_turned_to_autograd_grad():
    def body(rank):
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step, batch in enumerate(batches(bad_at=7 if rank else None)):
            model(batch).sum().backward() if step < 2 else None
            for each, grad in zip(model.parameters(), torch.autograd.grad(model(batch).sum(), model.parameters())):
                dist.all_reduce(grad := grad.contiguous())
                each.grad = grad
            optimizer.step()

    assert has(said(job(body)), "since step 8", "began on rank 1")


def test_a_skipped_step_is_not_blamed_and_a_second_optimizer_shares_the_evidence():
    def body(rank):
        model = DDP(net())
        optimizers = [torch.optim.SGD(layer.parameters(), 0.01) for layer in (model.module[2], model.module[0])]
        for step, batch in enumerate(batches(bad_at=None if rank else 3)):
            model.zero_grad()
            poison = model.module[0].bias.register_hook(lambda grad: grad * (math.nan if (rank, step) == (1, 4) else 1))  # noqa: B023
            model(batch).sum().backward()
            poison.remove()
            for optimizer in optimizers * (step != 3):
                optimizer.step()

    assert has(said(job(body)), "began on rank 1", r"`0\.bias`")


def test_a_step_that_is_skipped_by_zeroing_and_a_subclass_that_steps_through_its_base():
    class Own(torch.optim.SGD):
        def step(self):
            super().step()

    def body(rank):
        model = DDP(net())
        _base, optimizer = torch.optim.SGD(net().parameters()), Own(model.parameters(), 0.01)
        for step, batch in enumerate(batches()):
            optimizer.zero_grad(set_to_none=False)
            model(batch * (torch.nan if (rank, step) in ((0, 3), (1, 4)) else 1)).sum().backward()
            if step != 3:
                optimizer.step()

    assert [has(each, "since step 4", "began on rank 1") for each in said(job(body))] == [True]


def through_megatron(loss):
    from megatron.core.pipeline_parallel.schedules import custom_backward

    custom_backward(loss, None)


def through_the_engine(loss):
    torch.autograd.Variable._execution_engine.run_backward((loss,), (torch.ones(()),), False, False, (), True, True)


@pytest.mark.parametrize(
    ("backward", "fact"),
    [
        pytest.param(through_megatron, "loss was already", marks=needs("megatron")),
        (through_the_engine, "the gradients were not finite"),
    ],
)
def test_a_job_that_calls_autograds_engine_itself(backward, fact):
    if backward is through_megatron:
        import_module("megatron.core.pipeline_parallel.schedules")

    def body(rank):
        model = by_hand(net())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        assert "no optimizer step" in record("first_nan").reason
        for batch in batches(bad_at=5 if rank else None):
            optimizer.zero_grad()
            backward(model(batch).sum())
            model.before_step()
            optimizer.step()
        return record("slow_ranks").reason, timing.timer.peers is not None

    outcomes = job(body)
    assert [has_peers and "step" not in reason for reason, has_peers in values(outcomes)] == [True] * 2
    assert [has(each, "since step 6", "began on rank 1", fact) for each in said(outcomes)] == [True], outcomes


def test_no_mode_meets_our_operators_and_no_loss_is_kept():
    def body(rank):
        from torch.utils._python_dispatch import TorchDispatchMode

        class Counting(TorchDispatchMode):
            count = 0

            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                self.count += 1
                return operator(*args, **(kwargs or {}))

        model, logits = DDP(net()), torch.ones(9, requires_grad=True) * 2
        with Counting() as mode:
            train(model, batches())
        logits[7].backward()
        return mode.count, torch._C._storage_Use_Count(logits.untyped_storage()._cdata)

    assert quiet(body) == quiet(body, mode="off")


def unusual_optimizers(rank):
    class Unhashable(torch.optim.SGD):
        __hash__ = None

    model = net()
    model.idle = torch.nn.Parameter(torch.ones(99))
    model.idle.untyped_storage().resize_(0)
    lazy = torch.nn.LazyLinear(2)
    optimizer = Unhashable([*model.parameters(), *lazy.parameters()], 0.01)
    for batch in batches():
        model(batch).sum().backward()
        optimizer.step()


def skipped(rank):
    model = DDP(net())
    model.before_step = lambda: bool(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite())
    train(model, batches(bad_at=3 if rank else None))


def cleaned(rank):
    model = DDP(net())
    model.before_step = lambda: [each.grad.nan_to_num_() for each in model.parameters()]
    train(model, batches(bad_at=3 if rank else None))


def padded(rank):
    model = net()
    model.table = torch.nn.Parameter(torch.tensor([1.0, math.nan]))
    train(DDP(model, find_unused_parameters=True), batches())


@pytest.mark.parametrize("body", [skipped, cleaned, padded, unusual_optimizers])
def test_a_nan_that_is_meant_or_never_reaches_the_weights(body):
    quiet(body, mode="strict")


# Slow ranks


def prepare_the_batch(seconds):
    time.sleep(seconds)


def batches_until(fact, work, device="cpu"):
    """Ends on every rank at the same step, once one has logged the fact."""
    side, is_over = dist.new_group(backend="gloo"), torch.zeros(1, device="cpu")
    for step, batch in enumerate(batches(600, work=work, device=device)):
        yield batch
        if step % 8 == 7:
            dist.all_reduce(is_over.fill_(is_logged(fact)), group=side)
            if is_over:
                return


@since(2, 8)
def test_a_slow_loader_under_fsdp_shows_in_the_warning_and_in_the_metrics(tmp_path):
    def body(rank):
        assert pghardening.metrics() == {}
        collate = lambda batch: (time.sleep(0.2 * rank), batch)[1]  # noqa: E731
        loader = iter(DataLoader(range(600), None, collate_fn=collate))
        train(sharded(net()), batches_until("is slow", lambda step: next(loader)))
        return pghardening.metrics()

    outcomes = job(body, env={"REPORT_DIR": str(tmp_path)})
    fast, slow = values(outcomes)
    assert has(said(outcomes), r"rank 1 \(.+\) is slow", "for its DataLoader")
    assert fast["peers_share"] > slow["peers_share"] and slow["loader_share"] > fast["loader_share"]
    assert sum(value for name, value in slow.items() if name.endswith("_share")) == pytest.approx(1)
    assert json.loads(next(tmp_path.glob("straggler-*")).read_text())["suspects"][0]["rank"] == 1


def test_collections_are_timed_in_their_steps():
    def body(rank):
        gc.disable()
        train(DDP(net()), batches(12, work=lambda step: step == 7 + rank and gc.collect()))
        pghardening.metrics()
        return [step.number for step in slow_ranks.state.watch.pace.steps if step.collecting]

    assert quiet(body) == [[8], [9]]


def test_only_data_parallel_peers_of_the_same_stage_are_compared():
    def stages_with_a_tied_weight(rank):
        train(by_hand(net()), batches(work=lambda step: (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)))
        return timing.timer.peers.stage

    def models_of_their_own(rank):
        train(net(), batches(work=lambda step: dist.barrier()))
        return timing.timer.peers

    assert len(set(quiet(stages_with_a_tied_weight))) == 2
    assert quiet(models_of_their_own) == [None, None]


def test_a_rank_that_has_stopped_stepping_withdraws_its_score():
    """Its peers may go on alone with longer batches, as under DDP's join."""

    def body(rank):
        LIMITS.pace_window = 0
        train(DDP(net()), batches(40))
        until(lambda: "at_least" in session.current.machine.publisher.published)
        until(lambda: "at_least" not in session.current.machine.publisher.published)

    quiet(body)


def test_the_collection_clock_runs_no_python_in_which_a_signal_would_be_lost():
    def body():
        gc.disable()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # A callback that runs no Python either, and leaves a signal pending as the collection starts
        phases = type("Phases", (), {"start": property(partial(next, iter(_thread.interrupt_main, 1)))})
        gc.callbacks[:] = [partial(getattr, phases())]
        clock = CollectionClock()
        clock.start()
        with pytest.raises(KeyboardInterrupt):
            [gc.collect() for _ in range(2)]
        return clock.seconds

    assert alone(body, bare=(0,)).value > 0


def test_inspect_puts_the_ranks_that_wait_least_first():
    usual = {"step_seconds": 0.1, "work_share": 0.4, "loader_share": 0, "gc_share": 0, "peers_share": 0.6}
    places = [inspect.Place(rank, f"node{rank // 8}", metrics=usual) for rank in range(8192)]
    places[9].metrics = {**usual, "loader_share": 0.6, "peers_share": 0}
    _, _, slow, rest = inspect.pace(places)
    assert slow == "  100 ms [########LLLLLLLLLLLL] rank 9 (node1): own work 40%, loader 60%"
    assert rest.startswith("  100 ms [########............] ranks 0-8, 10-8191")


# On a GPU


def on_the_gpu(wrap, device=0.02, count=25, bad_at=None):
    """Returns the host syncs after the first steps, of which DDP times ten."""
    syncs = []

    def work(step):
        syncs.append(__import__("emugpu").host_syncs() if IS_EMULATED else 0)
        keep_the_device_busy(device)

    model = wrap(net("cuda"))
    train(model, batches(count, bad_at, work, "cuda"))
    return syncs[-1] - syncs[12]


@needs_gpu
@pytest.mark.parametrize("wrap", [DDP, sharded])
def test_a_slow_device_is_named_though_both_hosts_launch_alike(wrap):
    def body(rank):
        work = lambda step: keep_the_device_busy(0.01 + 0.1 * rank)  # noqa: E731
        train(wrap(net("cuda")), batches_until("is slow", work, "cuda"))

    outcomes = job(body, gpu="nccl")
    assert values(outcomes) and has(said(outcomes), r"rank 1 \(.+\) is slow", "on its device, cuda:"), outcomes


@needs_gpu
def test_a_slow_host_is_named_with_its_line():
    def body(rank):
        train(DDP(net("cuda")), batches_until("is slow", lambda step: prepare_the_batch(0.12 * rank), "cuda"))

    outcomes = job(body, gpu="nccl")
    assert has(said(outcomes), "rank 1 .* is slow", "its host, most of all at .* in prepare_the_batch"), outcomes


@needs_gpu
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_nan_on_the_gpu_is_traced_without_a_host_sync(wrap):
    outcomes = job(lambda rank: on_the_gpu(wrap, count=25, bad_at=15 if rank else None), gpu="nccl")
    assert values(outcomes) == [0, 0]
    assert [has(each, "since step 16", "began on rank 1") for each in said(outcomes)] == [True], outcomes


@needs_gpu
def test_a_nan_is_traced_though_the_optimizer_is_gone_before_the_device_gets_there():
    outcomes = job(lambda rank: on_the_gpu(by_hand, device=0.2, count=14, bad_at=13 if rank else None), gpu="nccl")
    assert has(said(outcomes), "since step 14", "began on rank 1")
