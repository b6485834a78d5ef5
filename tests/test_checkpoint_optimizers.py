"""A run that asks for its optimizer's state, or resumes from it, equals one that does neither."""

import copy
from functools import partial

import pytest
import torch
from checkpointing import dcp, folder, heard, round_trip, run, says, stock
from jobs import error_of, since
from torch import optim
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.optim import lr_scheduler

ADAM = partial(optim.AdamW, lr=0.1)
SGD = partial(optim.SGD, lr=0.01)
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)
FULL = StateDictOptions(full_state_dict=True)
SENT = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = torch.nn.Parameter(torch.linspace(-1, 2, 6, dtype=torch.float64).view(3, 2))
        self.expert = torch.nn.Parameter(torch.linspace(2, 0.5, 4, dtype=torch.float64).view(2, 2))

    def forward(self, expert=True):
        return self.trunk.pow(4).sum() + (self.expert.pow(4).sum() if expert else 0)


class Homemade(optim.Optimizer):
    """Counts in its group, starts from the first gradient, and shrinks the weights whatever the rate."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for parameter in (each for each in group["params"] if each.grad is not None):
                mean = self.state[parameter].setdefault("mean", parameter.grad.clone())
                parameter.mul_(0.9).sub_(mean.lerp_(parameter.grad, 0.5), alpha=group["lr"] / group["count"])


class Anchored(optim.SGD):
    """Its state is the first weights, so a real checkpoint looks just like that of upstream's step."""

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.lerp_(self.state[parameter].setdefault("anchor", parameter.clone()), 0.5)
        super().step(closure)


class Grouped(optim.SGD):
    """Keeps its state in its group."""

    @torch.no_grad()
    def step(self, closure=None):
        group = self.param_groups[0]
        total = group.setdefault("total", torch.zeros(())).add_(group["params"][0].grad.norm())
        group["params"][0].grad.div_(1 + total)
        super().step(closure)


KINDS = ["Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop"]
EVERY = [
    *(partial(getattr(optim, name), lr=0.01, weight_decay=0.1) for name in KINDS if hasattr(optim, name)),
    optim.Rprop,
    SGD,
    partial(SGD, momentum=0.9, weight_decay=0.5, nesterov=True),
    partial(SGD, momentum=0.9, dampening=0.5),
    partial(ADAM, amsgrad=True, foreach=True),
    partial(ADAM, fused=True),
    partial(optim.RMSprop, momentum=0.5, centered=True),
    Homemade,
]


def fresh(make=ADAM, sharded=False):
    model = Net()
    if sharded:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return model, make(model.parameters())


def train(model, optimizers, steps=2, **options):
    def closure():
        model.zero_grad()
        loss = model(**options)
        loss.backward()
        return loss

    for _ in range(steps):
        closure()
        for each in optimizers if isinstance(optimizers, list) else [optimizers]:
            each.step(*[closure] * isinstance(each, optim.LBFGS))
        model.zero_grad()
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    return [each.round(decimals=7).tolist() for each in whole]  # torch's own load widens NAdam's mu_product


def both(pair, options=None):
    return dict(zip(("model", "optim"), get_state_dict(*pair, options=options)))


def resume(old, new, options=None):
    state = round_trip(both(old, options), both(new, options))
    sent = {} if options is SENT and torch.distributed.get_rank() else state["optim"]
    set_state_dict(*new, model_state_dict=state["model"], optim_state_dict=sent, options=options)


def test_asking_changes_no_optimizer():
    def body(rank):
        for make in EVERY:
            asked, resumed, steps = fresh(make), fresh(make), []
            asked[1].register_step_post_hook(lambda *_, steps=steps: steps.append(1))
            resume(asked, resumed)
            assert not steps
            assert train(*asked) == train(*resumed) == train(*fresh(make)), make
        for make, facts in [(ADAM, ["AdamW"]), (Homemade, ["Homemade"]), (partial(SGD, momentum=0.9), [])]:
            pair = fresh(make)
            with says():
                kept = get_optimizer_state_dict(*pair)
            with says(*facts, case=make):
                train(*pair)
            for name, value in kept["state"]["trunk"].items():  # a job may save the same dict again
                assert torch.equal(value, pair[1].state[pair[0].trunk][name])

    run(body, world=1)


def test_ordinary_resumes_are_silent_and_work_with_stock_on_either_side():
    def body(rank):
        for make in [*EVERY, partial(Anchored, lr=0.01)]:
            old, new, in_place = fresh(make), fresh(make), fresh(make)
            train(*old, steps=1)
            with says(case=make):
                resume(old, new)
                round_trip(both(old), both(in_place))
                assert train(*new) == train(*in_place) == train(*old), make
        assert "total" in both(fresh(partial(Grouped, lr=0.01)))["optim"]["param_groups"][0]
        path, new = folder(), fresh()
        dcp.save(both(fresh()), checkpoint_id=path)
        with stock():
            dcp.load(both(new), checkpoint_id=path)
            assert train(*new) == train(*fresh())
            dcp.save(both(new), checkpoint_id=path + "b")
        with says():
            last = fresh()
            dcp.load(both(last), checkpoint_id=path + "b")
            assert train(*last) == train(*new)

    run(body, world=1, mode="strict")


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=since(2, 6))])
def test_no_state_is_lost_or_invented(sharded):
    def gradients_present(old, new):
        train(*old)
        new[0]().backward()

    def partial_warm_up(old, new):
        train(*old)
        train(*new, expert=False)

    def no_gradient_yet(old, new):
        train(*old, expert=False)

    def frozen(old, new):
        train(*old)
        new[0].expert.requires_grad_(False)

    def body(rank):
        for options in (None, FLAT, FULL, SENT):
            for prepare in (gradients_present, partial_warm_up, no_gradient_yet, frozen):
                old, new = fresh(sharded=sharded), fresh(sharded=sharded)
                prepare(old, new)
                with says("expert", case=(prepare, options)):
                    resume(old, new, options)
                    new[0].requires_grad_(True)
                    assert train(*new) == train(*old), (prepare, options)
            old, new = fresh(SGD, sharded), fresh(partial(SGD, lr=1.0), sharded)
            resume(old, new, options)
            assert train(*new) == train(*old), options

    run(body)


def test_other_ways_to_lose_state():
    def body(rank):
        for make in (partial(optim.LBFGS, max_iter=3), ADAM):
            old, new = fresh(make), fresh(make)
            train(*old)
            if make is ADAM:
                round_trip(*({"model": model, "optim": optimizer} for model, optimizer in (old, new)))
            else:
                resume(old, new)
            assert train(*new) == train(*old), make
        with says("skipped_keys", "optim.state.0.exp_avg"):
            round_trip({"optim": old[1].state_dict()}, {"optim": fresh()[1].state_dict()})
        tables = [torch.nn.Embedding(3, 2, sparse=True) for _ in range(2)]
        old, new = ((table, optim.SparseAdam(table.parameters())) for table in tables)
        old[0](torch.tensor([1])).sum().backward()
        old[1].step()
        resume(old, new)
        assert new[1].state[new[0].weight]["step"] == 1

    run(body, world=1)


def test_what_the_job_leaves_out_stays_out():
    def body(rank):
        old, new, frozen = fresh(), fresh(), fresh()
        train(*old)
        with says():
            blank = get_optimizer_state_dict(*new)
            del blank["state"]["expert"], blank["param_groups"][0]["lr"]
            round_trip({"optim": get_optimizer_state_dict(*old)}, {"optim": blank})
            assert list(blank["state"]) == ["trunk"]
            assert "lr" not in blank["param_groups"][0]
            frozen[0].expert.requires_grad_(False)
            resume(old, frozen)
            train(*frozen)
        with pytest.raises(dcp.CheckpointException, match="Missing key"):
            resume(fresh(SGD), fresh())
        with pytest.raises((RuntimeError, KeyError), match="expert"), heard():  # the saved optimizer never had it
            resume(fresh(lambda parameters: ADAM(list(parameters)[:1])), fresh())
        flat = {key: value for key, value in both(old, FLAT)["optim"].items() if "state.expert" not in key}
        assert "'expert'" in str(error_of(set_optimizer_state_dict, *fresh(), flat, options=FLAT))
        lenient = StateDictOptions(strict=False)
        set_optimizer_state_dict(*new, flat, options=lenient)
        assert list(new[1].state) == [new[0].trunk]

    run(body, world=1)


def test_groups_and_several_optimizers():
    def with_empty_groups(places, lr, parameters):
        groups = [{"params": list(parameters)}]
        for place in places:
            groups.insert(place, {"params": [], "lr": lr * (place + 2)})
        return ADAM(groups, lr=lr)

    def several(kinds, lr, parameters):
        return [make([each], lr=lr * (at + 1)) for at, (make, each) in enumerate(zip(kinds, parameters))]

    def rates(optimizers):
        every = optimizers if isinstance(optimizers, list) else [optimizers]
        return [group["lr"] for each in every for group in each.param_groups]

    def body(rank):
        makers = [partial(with_empty_groups, places) for places in ([0], [1], [0, 2])]
        makers += [partial(several, kinds) for kinds in ([SGD, SGD], [SGD, ADAM], [ADAM, ADAM])]
        makers += [partial(several, [ADAM, lambda each, lr: with_empty_groups([0], lr, each)])]
        for make in makers:
            for options in (None, FLAT, FULL):
                old, new = fresh(partial(make, 0.01)), fresh(partial(make, 1.0))
                train(*old)
                with says(case=(make, options)):
                    resume(old, new, options)
                assert options is FLAT or rates(new[1]) == rates(old[1]), (make, options)
                assert train(*new) == train(*old), (make, options)

    run(body, world=1)


def test_schedulers_made_after_the_resume():
    def halving(optimizer, offset=0, **options):
        return lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5 ** (epoch + offset), **options)

    def forwarded(optimizer, saved):
        schedule = halving(optimizer)
        schedule.step()
        schedule.step()
        return schedule

    def restored(optimizer, saved):
        schedule = halving(optimizer)
        schedule.load_state_dict(copy.deepcopy(saved.state_dict()))
        return schedule

    cases = [
        (lambda optimizer, saved: halving(optimizer, 2), ["initial_lr=0.1"]),
        (forwarded, ["initial_lr=0.1"]),
        (lambda optimizer, saved: halving(optimizer, last_epoch=1), []),
        (restored, []),
        (lambda optimizer, saved: halving(optimizer), []),  # a new schedule, from the rate that it has now
    ]

    def body(rank):
        old = fresh()
        saved = halving(old[1])
        for _ in range(2):
            train(*old, steps=1)
            saved.step()
        for options in (None, FLAT, FULL, SENT):
            for make, facts in cases:
                new, rates = fresh(), []
                with says(*facts, case=(make, options)):
                    resume(old, new, options)
                    schedule = make(new[1], saved)
                    for _ in range(3):
                        rates.append(new[1].param_groups[0]["lr"])
                        train(*new, steps=1)
                        schedule.step()
                assert rates == [0.025, 0.0125, 0.00625], (make, options)

    run(body)


@since(2, 6)
def test_a_compiled_step_gains_no_graph_break():
    def body(rank):
        def breaks():
            torch._dynamo.reset()
            torch._dynamo.utils.counters.clear()
            model, optimizer = fresh()
            schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)
            get_optimizer_state_dict(model, optimizer)
            model().backward()
            torch.compile(lambda: (optimizer.step(), schedule.step()), backend="eager")()
            return sum(torch._dynamo.utils.counters["graph_break"].values())

        with stock():
            unpatched = breaks()
        assert breaks() == unpatched

    run(body, world=1)
