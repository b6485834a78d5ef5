"""A run that asks for its optimizer's state, or resumes from it, equals one that does neither, or else stock's."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from checkpointing import dcp, folder, heard, round_trip, run, says, stock
from jobs import HINTS, error_of, since
from torch import optim
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.optim import lr_scheduler

from pghardening.core.upstream import torch_release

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


class Wrapper(optim.Optimizer):
    """As Accelerate's."""

    def __init__(self, inner):
        self.inner = inner
        self.step, self.zero_grad, self.load_state_dict = inner.step, inner.zero_grad, inner.load_state_dict

    state = property(lambda self: self.inner.state)
    param_groups = property(lambda self: self.inner.param_groups)

    def state_dict(self):
        return self.inner.state_dict()


class Signs(optim.Optimizer):
    """As Lion: a step with zero gradients leaves no trace."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "weight_decay": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
            parameter.sub_(mean.lerp_(parameter.grad, 0.5).sign() + 0.1 * parameter, alpha=self.param_groups[0]["lr"])


class OwnPlanner(dcp.DefaultLoadPlanner):
    def create_local_plan(self):
        return super().create_local_plan()


def hooked(parameters):
    def average(optimizer, args, kwargs):
        for parameter, entry in optimizer.state.items():
            entry.setdefault("average", parameter.detach().clone()).lerp_(parameter.detach(), 0.1)

    optimizer = ADAM(parameters)
    optimizer.register_step_post_hook(average)
    return optimizer


KINDS = ["Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "RAdam", "RMSprop"]
KNOWN = [
    *(partial(getattr(optim, name), lr=0.01, weight_decay=0.1) for name in KINDS if hasattr(optim, name)),
    SGD,
    partial(SGD, momentum=0.9, weight_decay=0.5, nesterov=True),
    partial(ADAM, amsgrad=True, foreach=True),
    partial(ADAM, fused=True),
    partial(optim.RMSprop, momentum=0.5, centered=True),
]
UNKNOWN = [
    optim.ASGD,
    optim.Rprop,
    partial(SGD, momentum=0.9, dampening=0.5),
    Homemade,
    lambda parameters: Wrapper(ADAM(parameters)),
    partial(type("Subclass", (optim.Adam,), {}), lr=0.1),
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


def resume(old, new, options=None, **load_options):
    state = round_trip(both(old, options), both(new, options), **load_options)
    sent = {} if options is SENT and torch.distributed.get_rank() else state["optim"]
    set_state_dict(*new, model_state_dict=state["model"], optim_state_dict=sent, options=options)


def asked(make):
    pair = fresh(make)
    get_optimizer_state_dict(*pair)
    return pair


def test_asking_changes_none_of_torchs_optimizers():
    def body(rank):
        for make in KNOWN:
            with stock():
                unpatched, unasked = train(*asked(make)), train(*fresh(make))
            first, resumed = fresh(make), fresh(make)
            resume(first, resumed)
            with says(*["phantom_step", "before it had any"] * (unpatched != unasked), case=make):
                assert train(*first) == unasked
            with says(*["phantom_step"] * (unpatched != unasked), case=make):
                assert train(*resumed) == unasked
        with torch.inference_mode(), says():
            assert sorted(get_optimizer_state_dict(*fresh())["state"]) == ["expert", "trunk"]

    run(body, world=1)


def test_any_other_optimizer_takes_upstreams_step_and_is_warned_of():
    def body(rank):
        for make in UNKNOWN:
            with stock():
                unpatched = train(*asked(make))
            with says("phantom_step", "by a step with zero gradients", "if optimizer.state:", case=make):
                assert train(*asked(make)) == unpatched != train(*fresh(make))
        for make in (Signs, lambda parameters: Wrapper(SGD(parameters, momentum=0.9))):
            with says(case=make):
                assert train(*asked(make)) == train(*fresh(make))

    run(body, world=1)


@since(2, 13)
@pytest.mark.parametrize("kind", ["Adafactor", "Muon"])
def test_an_optimizer_that_cannot_step_raises_only_torchs_error(kind):
    def body(rank):
        model = torch.nn.Linear(2, 2, bias=False, dtype=torch.cfloat)
        with says(), pytest.raises(RuntimeError, match="does not support complex"):
            get_optimizer_state_dict(model, getattr(optim, kind)(model.parameters()))

    run(body, world=1)


def test_a_job_that_takes_the_step_back_itself_is_left_alone():
    def body(rank):
        for make in (ADAM, partial(ADAM, fused=True), lambda parameters: Wrapper(ADAM(parameters))):
            pair = asked(make)
            for entry in pair[1].state.values():
                entry["step"] -= 1
            with says(case=make):
                assert train(*pair) == train(*fresh(make))

    run(body, world=1)


def test_a_step_that_is_taken_back_is_neither_saved_nor_copied_as_negative():
    def taken_back():
        pair = fresh()
        given = get_optimizer_state_dict(*pair)
        for entry in given["state"].values():
            entry["step"] = entry["step"] - 1
        return pair, given

    def body(rank):
        path, count = folder(), {"o.state.trunk.step": torch.ones(())}
        with says():
            pair, given = taken_back()
            dcp.async_save({"o": given}, checkpoint_id=path).result()
            dcp.load(count, checkpoint_id=path)
            pair, given = taken_back()
            torch.save([{}, given], "list")
            assert count["o.state.trunk.step"] == torch.load("list")[1]["state"]["trunk"]["step"] == 0
            assert train(*copy.deepcopy(taken_back()[0])) == train(*pair) == train(*fresh())
        for keep in (lambda pair: dcp.async_save(both(pair), checkpoint_id=path + "b").result(), copy.deepcopy):
            with says("before it had any"):
                keep(asked(ADAM))

    run(body, world=1)


def test_settings_count_as_they_were_when_the_job_asked():
    def body(rank):
        decayed, subclass = asked(partial(SGD, momentum=0.9, weight_decay=0.1)), asked(type("Own", (optim.SGD,), {}))
        decayed[1].param_groups[0]["weight_decay"], subclass[1].param_groups[0]["weight_decay"] = 0, 0.1
        with says("before it had any"):
            train(*decayed)
        with says():
            train(*subclass)
            train(*asked(type("Own", (optim.RMSprop,), {})))

    run(body, world=1)


@since(2, 8)
def test_asking_keeps_nothing_alive_and_lets_state_be_swapped():
    def body(rank):
        for make in (ADAM, optim.ASGD):
            model, optimizer = asked(make)
            for tensor in optimizer.state[model.trunk].values():
                torch.utils.swap_tensors(tensor, tensor.clone())
            model.trunk.optimizer, alive = optimizer, weakref.ref(optimizer)
            del model, optimizer
            gc.collect()
            assert alive() is None, make

    run(body, world=1)


def test_a_memory_estimate_after_asking_meets_none_of_our_operators():
    def body(rank):
        from torch._subclasses import FakeTensorMode

        pair = asked(ADAM)
        with says(), FakeTensorMode():
            torch.ones(2, requires_grad=True).sum().backward()
        return len(pair[1].state)

    assert run(body, world=1) == [2]


def test_replicas_stay_equal_beside_an_unpatched_rank():
    def body(rank):
        old, new = fresh(), fresh()
        train(*old)
        new[0]().backward()
        with says(*["phantom_step", "unloaded_state.*skipped"] * (1 - rank)):
            resume(old, new)
            return train(*asked(ADAM)), train(*new)

    patched, unpatched = run(body, bare=(1,))
    assert patched == unpatched


def test_a_hook_on_one_rank_runs_as_on_stock_and_the_replicas_stay_equal():
    def body(rank):
        pair, calls = fresh(), []
        if rank == 0:
            pair[1].register_step_post_hook(lambda *_: calls.append(1))
        get_optimizer_state_dict(*pair)
        with says("before it had any"):
            assert train(*pair) == train(*fresh())
        return len(calls)

    assert run(body) == [3, 0]


def test_state_that_a_hook_makes_or_casts_is_kept():
    def start_at_one(optimizer, *_):
        for each in optimizer.param_groups[0]["params"]:
            optimizer.state[each] = optimizer.state[each] or {"step": torch.zeros(()), "square_avg": each.data * 0 + 1}

    def cast(optimizer, *_):
        for entry in optimizer.state.values():
            entry["square_avg"] = entry["square_avg"].bfloat16()

    def body(rank):
        started, halved = fresh(optim.RMSprop), fresh(optim.RMSprop)
        started[1].register_step_pre_hook(start_at_one)
        halved[1].register_step_post_hook(cast)
        first, second = (get_optimizer_state_dict(*each)["state"]["trunk"]["square_avg"] for each in (started, halved))
        return first.unique().tolist(), second.dtype

    assert run(body, world=1) == [([0.99], torch.bfloat16)]


def test_a_snapshot_of_a_step_that_the_job_took_back_loads():
    def body(rank):
        _, optimizer = asked(ADAM)
        for entry in optimizer.state.values():
            entry["step"] -= 1
        return [entry["step"].item() for entry in copy.deepcopy(optimizer.state_dict())["state"].values()]

    assert run(body, world=1) == [[0, 0]]


def test_a_checkpoint_is_converted_in_the_process_that_saved_it():
    def body(rank):
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        pair = fresh()
        train(*pair)
        with says():
            dcp.save(both(pair), checkpoint_id="saved")
            dcp_to_torch_save("saved", "whole")

    run(body, world=1)


def test_state_that_is_a_bare_tensor_is_passed_over():
    def body(rank):
        model, optimizer = fresh()
        optimizer.state[model.trunk] = torch.ones(2)
        return len(optimizer.state_dict()["state"])

    assert run(body, world=1) == [1]


def test_a_rank_that_is_switched_off_and_on_again_keeps_the_agreement():
    def body(rank):
        if rank == 0:
            with stock():
                pass
        return train(*asked(ADAM)) == train(*fresh())

    assert run(body) == [True, True]


def test_a_setting_on_one_rank_keeps_every_rank_from_a_repair():
    def body(rank):
        with stock():
            return train(*asked(ADAM))

    (unpatched,) = run(body, world=1)
    off_on_rank_1 = {"env": lambda rank: {"PHANTOM_STEP": "off"} if rank else {}}
    assert run(lambda rank: train(*asked(ADAM)), **off_on_rank_1) == [unpatched] * 2


@pytest.mark.skipif(not (2, 13) <= torch_release() < (2, 16), reason="other releases refuse the dict")
def test_a_flattened_dict_may_lack_state_that_no_step_reads():
    def body(rank):
        make = partial(SGD, momentum=0.9)
        old, new = fresh(make), fresh(make)
        train(*old, expert=False)
        new[0].load_state_dict(old[0].state_dict())
        saved = copy.deepcopy(get_optimizer_state_dict(*old, options=FLAT))
        with says():
            set_optimizer_state_dict(*new, saved, options=FLAT)
            assert train(*new, expert=False) == train(*old, expert=False)

    run(body, world=1)


def test_ordinary_resumes_are_silent_and_work_with_stock_on_either_side():
    def body(rank):
        for make in [*KNOWN, *UNKNOWN, hooked, partial(Anchored, lr=0.01)]:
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


def gradients_present(old, new):
    train(*old)
    new[0]().backward()


def partial_warm_up(old, new):
    train(*old)
    train(*new, expert=False)


def no_gradient_yet(old, new):
    train(*old, expert=False)


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=since(2, 8))])
def test_no_state_is_lost_or_invented(sharded):
    def body(rank):
        for options in (None, FLAT, FULL, SENT):
            for prepare in (gradients_present, partial_warm_up, no_gradient_yet):
                old, new = fresh(sharded=sharded), fresh(sharded=sharded)
                prepare(old, new)
                is_told = options is not SENT or not rank or prepare is no_gradient_yet
                with says(*["expert"] * is_told, case=(prepare, options)):
                    if options in (None, FLAT) or prepare is no_gradient_yet:
                        resume(old, new, options)
                    else:  # as from torch.load
                        state = copy.deepcopy(both(old, options))
                        sent = state["optim"] if is_told else None
                        set_state_dict(*new, model_state_dict=state["model"], optim_state_dict=sent, options=options)
                assert train(*new) == train(*old), (prepare, options)
            old, new = fresh(SGD, sharded), fresh(partial(SGD, lr=1.0), sharded)
            resume(old, new, options)
            assert train(*new) == train(*old), options

    run(body)


def test_what_cannot_be_repaired_ends_as_on_stock_with_a_warning():
    def ending(prepare, make, options, planner):
        old, new = fresh(make), fresh(make)
        prepare(old, new)
        try:
            resume(old, new, options, planner=planner and planner())
        except (RuntimeError, AssertionError, KeyError, dcp.CheckpointException) as error:
            return type(error)
        return train(*new)

    def body(rank):
        cases = [(make, None, None) for make in UNKNOWN] + [(ADAM, None, OwnPlanner)]
        for case in cases:
            for prepare in (gradients_present, partial_warm_up, no_gradient_yet):
                with stock():
                    unpatched = ending(prepare, *case)
                with says(*["expert"] * (prepare is not no_gradient_yet or not case[2]), case=(prepare, case)):
                    assert ending(prepare, *case) == unpatched

    run(body, world=1)


@since(2, 13)
def test_an_error_is_lifted_whatever_the_hooks():
    def ending(make, options, is_scheduled, has_hook):
        old, new = fresh(make), fresh(make)
        for _, optimizer in (old, new) if has_hook else ():
            optimizer.register_step_post_hook(lambda *_: None)
        if is_scheduled:
            lr_scheduler.StepLR(old[1], 5)
        train(*old)
        try:
            set_optimizer_state_dict(*new, get_optimizer_state_dict(*old, options=options), options=options)
        except (AssertionError, KeyError, ValueError) as error:
            return type(error)

    def body(rank):
        full_and_flat = StateDictOptions(full_state_dict=True, flatten_optimizer_state_dict=True)
        subclass = partial(type("Own", (optim.SGD,), {}), lr=0.1)
        for case in [(ADAM, FULL, True), (ADAM, full_and_flat, False), (SGD, FULL, False)]:
            with stock():
                assert ending(*case, has_hook=True)
            for has_hook in (False, True):
                with says("Unpatched, it fails"):
                    assert ending(*case, has_hook) is None
        for fix, *case in [
            (r"(?s)param_groups.0.initial_lr.*make the scheduler", partial(subclass, momentum=0.9), FULL, True),
            ("without flatten_optimizer_state_dict", partial(subclass, momentum=0.9), full_and_flat, False),
            (r"its own `optimizer.state_dict\(\)`", partial(SGD, dampening=0.5), FULL, False),
        ]:
            with stock():
                error = ending(*case, has_hook=False)
            with says(fix):
                assert ending(*case, has_hook=False) is error is not None
        with says():
            set_state_dict(Net(), [], model_state_dict=Net().state_dict(), optim_state_dict={}, options=full_and_flat)

    run(body, world=1)


def test_state_that_only_rank_0_gets():
    def body(rank):
        old, new = fresh(optim.ASGD), fresh(optim.ASGD)
        partial_warm_up(old, new)
        with says(*["full_optimizer_state", "state.expert.step", "rank 0 alone"] * (1 - rank)):
            set_optimizer_state_dict(*new, {} if rank else get_optimizer_state_dict(*old), options=SENT)
        return len(new[1].state)

    assert run(body) == [2, 1]


@since(2, 13)
def test_fsdp1_is_warned_of():
    def body(rank):
        from torch.distributed.fsdp import FullyShardedDataParallel

        models = [
            FullyShardedDataParallel(Net(), device_id=torch.device("cpu"), use_orig_params=True) for _ in range(3)
        ]
        old, new, with_gradients = ((each, ADAM(each.parameters())) for each in models)
        old[0]().backward()
        old[1].step()
        with says():
            resume(old, new)
        with_gradients[0]().backward()
        with says("unloaded_state", "'trunk', 'expert'"):
            resume(old, with_gradients)

    run(body)


def test_a_frozen_parameter_is_spoken_of_only_when_it_thaws():
    def body(rank):
        for options in (None, FLAT):
            for is_loaded in (True, False):
                old, new = fresh(), fresh()
                train(*old)
                new[0].expert.requires_grad_(False)
                with says(case=options):
                    resume(old, new, options) if is_loaded else set_optimizer_state_dict(
                        *new, both(old, options)["optim"]
                    )
                    train(*new)
                assert not new[1].state.get(new[0].expert)
                new[0].requires_grad_(True)
                with says(r"\['expert'\]", "frozen", case=options):
                    train(*new)

    run(body, world=1)


@since(2, 13)
@pytest.mark.parametrize("steps", [0, 2])
def test_a_frozen_parameter_that_has_state_from_the_start(steps):
    def body(rank):
        old, new = fresh(optim.Adagrad), fresh(optim.Adagrad)
        train(*old, steps=steps)
        new[0].expert.requires_grad_(False)
        resume(old, new)
        new[0].requires_grad_(True)
        with says(*[r"\['expert'\]", "frozen"] * bool(steps)):
            train(*new)

    run(body, world=1)


@since(2, 13)
def test_a_parameter_that_thaws_between_the_load_and_set_state_dict():
    def body(rank):
        old, new = fresh(), fresh()
        new[0].expert.requires_grad_(False)
        gradients_present(old, new)
        with says(r"skipped saved optimizer state of the parameters \['trunk'\]"):
            state = round_trip(both(old), both(new))
            new[0].requires_grad_(True)
            set_optimizer_state_dict(*new, state["optim"])

    run(body, world=1)


def test_other_ways_to_lose_state():
    def body(rank):
        old = fresh()
        train(*old)
        with says("unloaded_state", r"skipped.*\[0, 1\]"):  # numbers don't prove that these are the same parameters
            new = fresh()
            round_trip({"optim": old[1]}, {"optim": new[1]})
        assert not new[1].state
        with says("unloaded_state", "skipped"):
            new = fresh()
            round_trip({"optim": old[1].state_dict()}, {"optim": copy.deepcopy(new[1].state_dict())})
        old[1].state[old[0].trunk]["late"] = torch.ones(2)
        with says(r"\['trunk'\]", "a later step"):
            resume(old, fresh())
        tables = [torch.nn.Embedding(3, 2, sparse=True) for _ in range(2)]
        old, new = ((table, optim.SparseAdam(table.parameters())) for table in tables)
        old[0](torch.tensor([1])).sum().backward()
        old[1].step()
        resume(old, new)
        assert new[1].state[new[0].weight]["step"] == 1

    run(body, world=1)


def test_what_the_job_leaves_out_stays_out():
    def body(rank):
        old, new = fresh(), fresh()
        train(*old)
        with says():
            blank = get_optimizer_state_dict(*new)
            del blank["state"]["expert"], blank["param_groups"][0]["lr"]
            round_trip({"optim": get_optimizer_state_dict(*old)}, {"optim": blank})
            assert list(blank["state"]) == ["trunk"]
            assert "lr" not in blank["param_groups"][0]
            new = fresh()
            new[0]().backward()
            round_trip(both(old), {"optim": {**both(new)["optim"], "state": {}}})
        round_trip(both(old), both(new))
        assert not new[1].state  # until set_state_dict
        if torch_release() < (2, 10):  # upstream's own KeyError names the parameter there
            return
        new = fresh()
        flat = {key: value for key, value in both(old, FLAT)["optim"].items() if "state.expert" not in key}
        with pytest.raises(RuntimeError, match=r"Missing optimizer state.*'expert'"):
            set_optimizer_state_dict(*fresh(), flat, options=FLAT)
        set_optimizer_state_dict(*new, flat, options=StateDictOptions(strict=False))
        assert list(new[1].state) == [new[0].trunk]

    run(body, world=1)


@pytest.mark.parametrize("options", [None, FLAT])
def test_a_checkpoint_of_another_optimizer_still_fails_to_load(options):
    def body(rank):
        renamed = torch.nn.Sequential(Net())
        others = [
            fresh(SGD),
            fresh(lambda parameters: ADAM(list(parameters)[:1])),
            (renamed, ADAM(renamed.parameters())),
        ]
        for other in others:
            with pytest.raises(dcp.CheckpointException, match="Missing key"), says():
                round_trip(*({"optim": both(each, options)["optim"]} for each in (other, fresh())))

    run(body, world=1)


@pytest.mark.parametrize("setting", ["initial_lr", "seen"])
def test_matching_empty_groups_hides_no_skipped_setting(setting):
    def body(rank):
        old, new = (fresh(lambda parameters: ADAM([{"params": []}, {"params": parameters}])) for _ in range(2))
        train(*old)
        for group in old[1].param_groups:
            group[setting] = 0.1
        with heard() as said:
            resume(old, new)
        return [f"['{setting}']" in each for each in said if "skipped the saved settings" in each]

    assert run(body, world=1) == [[True] * (setting == "seen")]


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

    upstreams = IndexError if torch_release() >= (2, 10) else LookupError  # earlier ones raise either kind

    def body(rank):
        makers = [partial(with_empty_groups, places) for places in ([0], [1], [0, 2])]
        makers += [partial(several, kinds) for kinds in ([SGD, SGD], [SGD, ADAM], [ADAM, ADAM])]
        makers += [partial(several, [ADAM, lambda each, lr: with_empty_groups([0], lr, each)])]
        for make in makers:
            for options in (None, FLAT) if torch_release() in ((2, 5), (2, 6)) else (None, FLAT, FULL):
                old, new = fresh(partial(make, 0.01)), fresh(partial(make, 1.0))
                train(*old)
                with stock():
                    try:
                        spare = fresh(partial(make, 1.0))
                        resume(old, spare, options)
                        fails = rates(spare[1]) != rates(old[1])
                    except (AssertionError, LookupError, RuntimeError, ValueError):
                        fails = True
                every = new[1] if isinstance(new[1], list) else [new[1]]
                if options is FLAT and not all(group["params"] for each in every for group in each.param_groups):
                    with says("no settings for the empty parameter groups", case=make), pytest.raises(upstreams):
                        resume(old, new, options)
                    continue
                with says(*["Unpatched, it fails"] * fails, case=(make, options)):
                    resume(old, new, options)
                assert rates(new[1]) == rates(old[1]), (make, options)
                assert train(*new) == train(*old), (make, options)

    run(body, world=1)


def test_schedulers_made_after_the_resume():
    def halving(optimizer, offset=0, **options):
        return lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5 ** (epoch + offset), **options)

    def wound_forward(optimizer):
        schedule = halving(optimizer)
        schedule.step()
        return schedule

    def restored(optimizer):
        schedule = halving(optimizer)
        schedule.load_state_dict({"base_lrs": [0.1], "last_epoch": 2, "lr_lambdas": [None]})
        return schedule

    def with_own_base(optimizer):
        optimizer.param_groups[0]["initial_lr"] = 0.025
        return halving(optimizer, 2)

    def rates(make, options):
        old, new, found = fresh(), fresh(), []
        halving(old[1], 2)
        train(*old)
        resume(old, new, options)
        schedule = make(new[1])
        for _ in range(3):
            found.append(new[1].param_groups[0]["lr"])
            train(*new, steps=1)
            schedule.step()
        return found

    def body(rank):
        for options in (None, FLAT):
            for make in (partial(halving, offset=2), wound_forward, restored, halving, with_own_base):
                with stock():
                    unpatched = rates(make, options)
                is_right = make in (restored, halving, with_own_base)
                with says(*["0.025 for its base", "initial_lr"] * (not is_right), case=(make, options)):
                    assert rates(make, options) == unpatched
            assert "before `get_state_dict`" in str(error_of(rates, partial(halving, last_epoch=1), options))
        old, new = fresh(), fresh()
        halving(old[1], 2)
        set_optimizer_state_dict(*new, {} if rank else get_optimizer_state_dict(*old), options=SENT)
        with says(*["initial_lr to rank 0 alone"] * (1 - rank)):
            halving(new[1])

    run(body, env=HINTS)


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
        with says("phantom_step"):
            assert breaks() == unpatched

    run(body, world=1)
