"""Replicas that drift apart, and those that differ on purpose."""

import gc
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from jobs import HINTS, alone, has, job, needs_torchscript, quiet, refused, said, since, until, values
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from pghardening.peers import session

pytestmark = since(2, 4)


def net(seed=0, depth=2):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(depth)))


def backward(model, batch=None):
    draw = torch.Generator().manual_seed(torch.randint(1 << 30, ()).item() + dist.get_rank())
    (model(torch.randn(3, 4, generator=draw) if batch is None else batch) - 1).square().mean().backward()


def train(model, steps=12, optimizer=None, skip=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05)
    for step in range(steps):
        optimizer.zero_grad()
        backward(model)
        optimizer.step() if step != skip else None


class ByHand:
    """An optimizer that is not torch's, and whose writes autograd doesn't see."""

    def __init__(self, model):
        self.zero_grad, self.parameters = model.zero_grad, list(model.parameters())

    def step(self):
        for each in self.parameters:
            each.data.sub_(each.grad, alpha=0.05)


def bypass(rank):
    model = DDP(net())
    train(model.module, optimizer=ByHand(model))


def skipped_step(rank):
    model = DDP(net())
    train(model, 130, ByHand(model), skip=120 if rank == 2 else None)


def rates(rank):
    model = DDP(net())
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    train(model, 5, optimizer)
    optimizer.param_groups[0]["lr"] /= 1 + (rank == 1)
    train(model, 5, optimizer)


def one_parameter_of_many(rank):
    model = DDP(net(depth=40))
    model.module[1].bias.data += rank == 0
    train(model, 4, torch.optim.SGD(model.parameters(), 0))


def one_rank_loads_and_steps_with_closures(rank):
    model = DDP(net())
    model.module[1].bias.data += rank == 0
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(5):
        optimizer.step(lambda: backward(model))


def bypass_after_an_evaluation(rank):
    model = DDP(net())
    with torch.no_grad():
        model(torch.ones(1, 4))
    train(model.module)


def only_the_last_steps(rank):
    model = DDP(net())
    train(model)
    train(model.module, 10)


def hybrid_shards(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    train(fully_shard(net(rank == 1), mesh=init_device_mesh("cpu", (3, 1), mesh_dim_names=("copies", "shards"))), 4)


def a_norm_under_tensor_parallelism(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

    model = torch.nn.Sequential(torch.nn.LayerNorm(4))
    model[0].weight.data += rank == 1
    train(
        parallelize_module(
            model, init_device_mesh("cpu", (3,)), {"0": SequenceParallel(sequence_dim=0, use_local_output=True)}
        ),
        4,
    )


DRIFTS = [
    (bypass, "never reduced", r"\.module", r"`0\.weight`", "between steps 1 and 2"),
    (skipped_step, "different numbers of optimizer steps: 121 on ranks 0, 1; 120 on rank 2", "steps 121 and 122"),
    (bypass_after_an_evaluation, "never reduced"),
    (one_rank_loads_and_steps_with_closures, "differed already in the first step"),
    (only_the_last_steps, "between steps 13 and 14"),
    (rates, r"\[0\.05\] on ranks 0, 2; \[0\.025\] on rank 1", "differs on rank 1 from ranks 0, 2"),
    (one_parameter_of_many, "differed already in the first step", r"`1\.bias` differs on rank 0"),
    pytest.param((hybrid_shards, "differed already in the first step", "on rank 1"), marks=since(2, 13)),
    pytest.param((a_norm_under_tensor_parallelism, r"`0\.weight` differs on rank 1"), marks=since(2, 13)),
]


@pytest.mark.parametrize("drift", DRIFTS, ids=lambda each: each[0].__name__)
def test_one_warning_gives_the_diagnosis(drift):
    body, *facts = drift
    outcomes = job(body, world=3)
    assert values(outcomes)
    assert [has(each, "replica_drift", *facts) for each in said(outcomes)] == [True], said(outcomes)


def test_strict_raises_and_the_patch_off_says_nothing():
    refused(bypass, "replica_drift", mode="strict")
    quiet(bypass, env={"REPLICA_DRIFT": "off"})


def test_drift_from_the_start_needs_no_more_than_ten_steps():
    def body(rank):
        model = DDP(net())
        train(model, 10, skip=0 if rank else None)
        until(lambda: session.current.machine.verdicts.doubts)

    assert len(said(job(body))) == 1


def accumulation_and_local_steps(rank):
    model = DDP(net(rank))
    for _ in range(5):
        with model.no_sync():
            for _ in range(1 + rank):
                backward(model)
        train(model, 1)
    with model.no_sync():
        train(model, 3, ByHand(model))
    train(model)


def uneven_inputs(rank):
    model = DDP(net())
    for _ in range(2):
        with model.join():
            train(model, 4 + 5 * rank)


def a_hook_of_its_own(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    model = DDP(net())
    model.register_comm_hook(None, noop_hook)
    train(model)


def ignored_frozen_and_not_a_number(rank):
    inner = net(rank, depth=3)
    DDP._set_params_and_buffers_to_ignore_for_model(inner, ["0.weight"])
    inner[1].requires_grad_(False)
    model = DDP(inner)
    inner[1].weight.data += rank
    train(model)
    inner[2].bias.data.fill_(float("nan"))
    train(model)


def perturbed_for_a_moment_and_swapped_at_the_end(rank):
    model = DDP(net())
    for _ in range(12):
        weight = model.module[0].weight.data
        saved = weight.clone()
        weight += 0.01 * rank
        backward(model)
        weight.copy_(saved)
        train(model, 1)
    model.module.load_state_dict(net(rank).state_dict())


def noise_in_every_pass(rank):
    model = DDP(net())
    weight, optimizer = model.module[0].weight.data, torch.optim.SGD(model.parameters(), 0.05)
    other = torch.optim.SGD(net().parameters(), 0.05)
    for _ in range(12):
        saved = weight.clone()
        weight += 0.01 * rank
        backward(model)
        other.step()
        weight.copy_(saved)
        optimizer.step()


def local_steps_between_averages(rank):
    model = DDP(net())
    for _ in range(3):
        train(model.module, 20)
        for parameter in model.parameters():
            dist.all_reduce(parameter.data.div_(2))
    train(model.module, 5)


def local_steps_and_one_average_at_the_end(rank):
    model = DDP(net())
    train(model.module, 30)
    for parameter in model.parameters():
        dist.all_reduce(parameter.data.div_(2))


def an_attack_with_no_optimizer(rank):
    model, data = DDP(net()), torch.rand(24, 4)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    for batch in (batch for _ in range(2) for batch in loader):
        backward(model, batch)


def several_models_and_a_backward_pass_on_one_rank(rank):
    first, second = DDP(net()), DDP(net(1))
    for step in range(8):
        train(first, 1)
        train(second, 2)
        backward(net())
        if (rank, step) == (0, 3):
            backward(first.module)


def noise_in_closures_and_in_accumulated_passes(rank):
    def perturbed_pass():
        noise = torch.randn(4, 4, generator=draw)
        model.module[0].weight.data += noise
        backward(model)
        model.module[0].weight.data -= noise

    draw = torch.Generator().manual_seed(rank)
    for has_closure in (True, False):
        model = DDP(net())
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for _ in range(5):
            for _ in range(0 if has_closure else 8):
                perturbed_pass()
            optimizer.step(perturbed_pass if has_closure else None)


def noise_that_the_optimizer_takes_back(rank, depth=2):
    class Perturbing(torch.optim.SGD):
        def step(self):
            weight.sub_(noise)
            super().step()

    model, draw = DDP(net(depth=depth)), torch.Generator().manual_seed(rank)
    optimizer, weight = Perturbing(model.parameters(), 0.001), model.module[0].weight.data
    for _ in range(12):
        noise = torch.randn(4, 4, generator=draw)
        weight.add_(noise)
        backward(model)
        optimizer.step()


def the_same_noise_in_a_model_of_many_parameters(rank):
    noise_that_the_optimizer_takes_back(rank, depth=20)


def weight_dropout(rank):
    warnings.simplefilter("error")
    model, draw = DDP(net(), find_unused_parameters=True), torch.Generator().manual_seed(rank)
    layer = model.module[0]
    raw, optimizer = layer.weight, torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(8):
        layer._parameters["weight"] = raw * torch.rand(4, 4, generator=draw)
        train(model, 1, optimizer)


def a_traced_wrapper(rank):
    torch.jit.trace(DDP(net()), torch.ones(1, 4))


def samplers(rank):
    model, data = DDP(net()), torch.rand(24, 4)
    optimizer, sampler = torch.optim.SGD(model.parameters(), 0.01), DistributedSampler(data)
    unshuffled, validation = DistributedSampler(data, shuffle=False, seed=rank), DistributedSampler(data, seed=rank)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for batch in (batch for each in (sampler, unshuffled) for batch in DataLoader(data, 4, sampler=each)):
            backward(model, batch)
            optimizer.step()
        for batch in DataLoader(data, 4, sampler=validation):  # with gradients, as for saliency, but no step
            backward(net(), batch)


@pytest.mark.parametrize(
    "body",
    [
        accumulation_and_local_steps,
        uneven_inputs,
        a_hook_of_its_own,
        ignored_frozen_and_not_a_number,
        perturbed_for_a_moment_and_swapped_at_the_end,
        several_models_and_a_backward_pass_on_one_rank,
        noise_in_every_pass,
        local_steps_between_averages,
        local_steps_and_one_average_at_the_end,
        an_attack_with_no_optimizer,
        samplers,
        noise_in_closures_and_in_accumulated_passes,
        pytest.param(a_traced_wrapper, marks=needs_torchscript),
        weight_dropout,
        noise_that_the_optimizer_takes_back,
        the_same_noise_in_a_model_of_many_parameters,
    ],
)
def test_ranks_that_differ_on_purpose(body):
    unchecked = "out of step" if body in (uneven_inputs, several_models_and_a_backward_pass_on_one_rank) else None
    quiet(body, unchecked, mode="strict", env={"FIRST_NAN": "off"} if body is ignored_frozen_and_not_a_number else {})


@since(2, 13)
def test_a_compiled_step_gets_no_new_graph_and_no_new_break():
    def body(rank):
        model = DDP(net())
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        train(torch.compile(model, backend="eager"), 5, optimizer)
        counters = torch._dynamo.utils.counters
        return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()), model.module[0].bias.tolist()

    assert quiet(body, deadline=120) == quiet(body, mode="off", deadline=120)


def test_it_keeps_no_model_alive_and_draws_no_random_number():
    def body(rank):
        model = DDP(net())
        train(model)
        references = weakref.ref(model.module), weakref.ref(model)
        weights = model.module[0].weight.tolist()
        assert not weakref.getweakrefcount(model.module[0].weight)
        del model
        gc.collect()
        return [each() for each in references], weights, torch.rand(1).item()

    assert quiet(body) == quiet(body, mode="off")


@pytest.mark.parametrize(
    ("mistake", "fact"),
    [
        ("seed", "seeds: 0 on rank 0; 1 on rank 1"),
        ("epoch", "epochs"),
        ("length", "24 on rank 0; 22"),
        ("", "set_epoch"),
    ],
)
def test_samplers_that_do_not_share_out_the_data(mistake, fact):
    def body(rank):
        model, data = DDP(net()), torch.rand(24 - 2 * (rank and mistake == "length"), 4)
        optimizer = ByHand(model) if mistake == "seed" else torch.optim.AdamW(model.parameters(), fused=True)
        sampler = DistributedSampler(data, seed=rank * (mistake == "seed"))
        for epoch in range(3):
            if mistake and not (rank and mistake == "epoch"):
                sampler.set_epoch(epoch)
            for batch in DataLoader(data, 4, sampler=sampler):
                backward(model, batch)
                optimizer.step()

    outcomes = job(body)
    assert values(outcomes)
    assert [has(each, "sampler_order", fact) for each in said(outcomes)] == [True], said(outcomes)


@pytest.mark.parametrize("sets_the_epoch", [False, True])
def test_a_missing_set_epoch_is_hinted_at_without_a_process_group(sets_the_epoch):
    def body():
        model, data = net(), torch.rand(64, 4)
        optimizer, sampler = torch.optim.SGD(model.parameters(), 0.01), DistributedSampler(data, 2, 0)
        for epoch in range(2):
            if sets_the_epoch:
                sampler.set_epoch(epoch)
            for batch in DataLoader(data, 4, sampler=sampler):
                model(batch).sum().backward()
                optimizer.step()

    assert has(alone(body, env=HINTS).log, "sampler_order.*still at epoch 0") != sets_the_epoch


def test_a_backward_pass_that_failed_is_named_as_the_cause_of_missing_gradients():
    def body(rank):
        model = DDP(net())
        hook = model.module[0].weight.register_hook(lambda gradient: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            backward(model)
        hook.remove()
        backward(model)

    refused(body, "ddp_errors", "That pass raised ZeroDivisionError", "wrap the model anew")


# A steady job's replicas are read in only some of its steps.


def test_late_drift_is_found_when_a_step_has_four_reduced_passes():
    def body(rank):
        model = DDP(net())
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for step in range(50):
            optimizer.zero_grad()
            for _ in range(4):
                backward(model)
            optimizer.step()
            model.module[0].weight.data *= 0.9 if rank and step > 15 else 1

    assert has(said(job(body)), "drifted apart")


def test_a_difference_in_the_last_reading_alone_draws_no_warning():
    def body(rank):
        model = DDP(net())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        train(model, 58, optimizer)
        model.module[0].weight.data += rank
        train(model, 1, optimizer)
        dist.broadcast(model.module[0].weight.data, 0)
        train(model, 4, optimizer)

    quiet(body)


def test_late_local_steps_with_an_optimizer_of_their_own_draw_no_warning():
    def body(rank):
        model = DDP(net())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        train(model, 60, optimizer)
        with model.no_sync():
            train(model, 3)
        train(model, 30, optimizer)

    quiet(body)


def test_two_models_that_share_an_optimizer_stay_watched():
    def body(rank):
        me = session.current.machine.me
        me.checks = me.checks._replace(audit_seconds=1000)  # so that the last audit must find it
        models = [DDP(net()), DDP(net(1))]
        optimizer = torch.optim.SGD([each for model in models for each in model.parameters()], 0.01)
        for step in range(170):
            train(models[step % 2], 1, optimizer)
            models[0].module[0].weight.data += rank * (step == 120)

    assert has(said(job(body)), "drifted apart")
