"""The rules that every patch, or every patch of one kind, must keep."""

import _signal
import functools
import gc
import inspect
import os
import signal
import socket
import sys
import types
import weakref
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue

import pytest
import torch
import torch.distributed as dist
from jobs import alone, free_port, has, job, needs, needs_torchscript, python, quiet, record, since, values
from test_lifecycle import AFFECTED, attribute_of, held_by, usable
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset

import pghardening
from pghardening.cli import libraries, verify
from pghardening.core import background
from pghardening.core.patch import Harm, Kind, load_patches

REPAIRS = sorted(name for name, patch in load_patches().items() if patch.kind is Kind.REPAIR)


@pytest.fixture(params=REPAIRS)
def repair(request):
    return usable(request.param)


def targets(patches):
    """The owner and the name of each function that the patches guard in this release."""
    for patch in patches:
        libraries.load(patch)
        for target in (target for part in patch.with_parts for target, _ in part.guards):
            *path, name = target.path.split(".")
            module = sys.modules.get(target.module)
            owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), path, module)
            if owner is not None and hasattr(owner, name):
                yield owner, name


def wrapped_now(before):
    return [name for (owner, name), original in before.items() if held_by(owner, name) is not original]


def originals(patches):
    return {attribute: held_by(*attribute) for attribute in targets(patches)}


def test_every_wrapper_shows_its_functions_own_signature():
    def probes(function):
        code = getattr(function, "__code__", None)
        if code is None:
            return None
        spec = inspect.getfullargspec(function)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return spec[:6], names, function.__defaults__, function.__kwdefaults__, str(inspect.signature(function))

    def body():
        every = list(targets(load_patches().values()))
        before = [probes(getattr(*each)) for each in every]
        pghardening.enable()
        return len(every), [each[1] for each, own in zip(every, before) if own and probes(getattr(*each)) != own]

    count, changed = alone(body, bare=(0,), env=AFFECTED).value
    assert count > 30 and changed == []


@since(2, 4)
@needs_torchscript
def test_torchscript_still_knows_the_functions_that_it_has_operators_for():
    def saved(x: torch.Tensor):
        torch.save(x, "saved")
        return x

    def body():
        assert torch.jit._builtins._find_builtin(torch.save)
        pghardening.enable()
        return torch.jit.script(saved)(torch.ones(1)).item()

    assert alone(body, bare=(0,)).value == 1


@since(1, 11)
def test_no_patch_keeps_a_destroyed_groups_store_open():
    def body(rank):
        gc.disable()
        holders = []
        for name in load_patches():
            os.environ["PGHARDENING_ONLY"] = name
            pghardening.enable()
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=1, rank=0)
            dist.barrier()
            dist.destroy_process_group()
            with socket.socket() as probe:
                holders += [name] * (probe.connect_ex(("127.0.0.1", port)) == 0)
            pghardening.disable()
        return holders

    port = free_port()
    assert values(job(body, world=1, init=False, bare=(0,))) == [[]]


def test_what_is_off_touches_nothing():
    def footprint():
        hooks = sys.excepthook, signal.signal, _signal.getsignal(signal.SIGINT), list(gc.callbacks)
        return hooks, len(sys._current_frames())

    def body(rank):
        others = originals(each for name, each in load_patches().items() if name != "megatron_repr")
        before = footprint()
        pghardening.enable()
        train(DDP(torch.nn.Linear(4, 4)))
        return wrapped_now(others), footprint() == before

    assert quiet(body, bare=(0, 1), env={"ONLY": "megatron_repr"}) == [([], True)] * 2


@since(2, 4)
def test_hints_are_not_installed_by_default():
    def body():
        parts = [part for patch in load_patches().values() for part in patch.with_parts]
        before = originals(load_patches().values())
        pghardening.enable()
        needed = {each.path.split(".")[-1] for part in parts if part.kind is not Kind.HINT for each, _ in part.guards}
        return set(wrapped_now(before)) - needed, record("partial_item").state, record("overlap").parts

    assert alone(body, bare=(0,)).value == (set(), "off", {"hints": "off"})


def train(model, batches=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for batch in torch.rand(4, 2, 4) + dist.get_rank() if batches is None else batches:
        optimizer.zero_grad()
        model(batch).sum().backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()


class Counting:
    """Counts each call of a method that a job may override, and that a check may be tempted to use."""

    calls = None

    def __init_subclass__(cls):
        def counted(name, method):
            def count(self, *args, **kwargs):
                Counting.calls[cls.__name__, name] = Counting.calls.get((cls.__name__, name), 0) + 1
                return method(self, *args, **kwargs)

            return count

        names = ["__len__", "__getitem__", "__repr__", "parameters", "named_parameters", "named_modules", "state_dict"]
        if not issubclass(cls, torch.nn.Module):  # FSDP2's own accessor finds a module's state in a dict
            names += ["__hash__", "__eq__"]
        for name in names:
            if getattr(cls, name, None):
                setattr(cls, name, counted(name, getattr(cls, name)))


class Data(Counting, torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.full((4,), index / 32)


class Model(Counting, torch.nn.Sequential):
    pass


class Optimizer(Counting, torch.optim.Adam):
    pass


def a_whole_job(wrap):
    """Returns weak references to all that it has made."""
    Counting.calls, data = {}, Data()
    model = Model(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to_empty(device="cpu")
    model.load_state_dict(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).state_dict())
    wrapped = wrap(model)
    optimizer, subset = Optimizer(wrapped.parameters()), Subset(data, range(32))
    optimizer.param_groups[0]["module"] = model
    loader = DataLoader(subset, 4, sampler=DistributedSampler(subset))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        train(wrapped, loader, optimizer)
    torch.save([wrapped.state_dict(), optimizer.state_dict()["state"]], f"saved{dist.get_rank()}")
    assert not any(map(weakref.getweakrefcount, optimizer.state))  # which would make swap_tensors fail
    return [weakref.ref(each) for each in (data, subset, loader, model, wrapped, optimizer, *optimizer.state)]


def fsdp2(model):
    mesh = import_module("torch.distributed.device_mesh").init_device_mesh("cpu", (2,))
    return import_module("torch.distributed.fsdp").fully_shard(model, mesh=mesh)


@since(2, 4)
@pytest.mark.parametrize("wrap", [DDP, pytest.param(fsdp2, marks=since(2, 8))])
def test_we_hold_none_of_the_jobs_objects_and_call_none_of_its_methods(wrap):
    def body(rank):
        torch.manual_seed(0)
        references = a_whole_job(wrap)
        gc.collect()
        return [each() is None for each in references], Counting.calls

    for patched, unpatched in zip(quiet(body, env=AFFECTED), quiet(body, mode="off")):
        assert patched[0] == unpatched[0]
        assert patched[1] == unpatched[1]


@since(2, 4)
def test_an_input_that_we_do_not_know_is_passed_over():
    class Anything(torch.nn.Linear):
        def forward(self, unknown):
            return super().forward(torch.ones(2, 4))

    def body(rank):
        rows = [torch.rand(2, 4), torch.rand(3, 4)]
        odd = [
            torch.nested.nested_tensor(rows),
            torch.nested.nested_tensor(rows, layout=torch.jagged),
            rows[0].to_sparse(),
            rows[0].to("meta"),
            rows[0].to(torch.float8_e5m2),
            torch.quantize_per_tensor(rows[0], 0.1, 0, torch.quint8),
            torch.rand(2, dtype=torch.cfloat).conj(),
            torch.empty(0),
            object(),
        ]
        for each in odd:
            train(DDP(Anything(4, 4)), [each])
            torch.save({"input": each} if type(each) is not object else {}, f"saved{rank}")

    quiet(body, env=AFFECTED)


@since(2, 4)
def test_a_step_makes_no_code_object_class_or_reference_cycle():
    def body(rank):
        def step():
            train(model, optimizer=optimizer)
            dist.all_reduce(torch.ones(2), async_op=True).wait()
            dist.all_gather_object([None, None], rank)

        def profile(frame, event, argument):
            if "pghardening" in frame.f_code.co_filename:
                seen[id(frame.f_code)] = frame.f_code

        model, seen = DDP(torch.nn.Linear(4, 4)), {}
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        step()
        gc.collect()
        gc.disable()
        sys.setprofile(profile)
        for _ in range(10):
            step()
        sys.setprofile(None)
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        places = [(each.co_filename, each.co_firstlineno, each.co_name, each.co_code) for each in seen.values()]
        twins = {each for each in places if places.count(each) >= 10}
        return twins, len(gc.garbage), sum(isinstance(each, (type, types.CodeType)) for each in gc.garbage)

    for (twins, garbage, made), (_, on_stock, _) in zip(quiet(body, env=AFFECTED), quiet(body, mode="off")):
        assert (twins, made) == (set(), 0) and garbage <= on_stock


@since(2, 13)
def test_a_running_job_imports_nothing_for_us():
    """torch's profiler reads the names of the code that an import has run, and freed."""
    code = f"""
import os, sys, traceback, pghardening, torch, torch._dynamo, torch.distributed as dist

def note(event, arguments):
    if event == "import":
        files = [each.f_code.co_filename for each, _ in traceback.walk_stack(sys._getframe(1))]
        if "/pghardening/" in next(each for each in files if "/torch/" in each or "/pgh" in each or "<string>" in each):
            print(arguments[0])

rank = int(not os.fork())
sys.addaudithook(note)
dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", world_size=2, rank=rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(torch.rand(40, 2) + rank):
    model(batch).sum().backward()
    optimizer.step()
dist.all_gather_object([None] * 2, rank)
dist.destroy_process_group()
"""
    ran = python("-c", code)
    assert (ran.returncode, ran.stdout) == (0, ""), ran.stderr


@since(2, 4)
def test_the_profiler_can_name_every_frame():
    def body(rank):
        model = DDP(torch.nn.Linear(4, 4))
        for _ in range(3):
            with torch.profiler.profile(with_stack=True) as profile:
                train(model)
        return [each.name for each in profile.events() if each.name.endswith("): handle") and ".py" not in each.name]

    assert quiet(body) == [[], []]


@since(2, 0)
def test_a_wait_of_our_thread_may_span_two_recordings_of_the_profiler():
    def body():
        questions, answers = SimpleQueue(), SimpleQueue()
        background.start(lambda: [answers.put(questions.get()) for _ in range(9)])
        for _ in range(4):
            with torch.profiler.profile(with_stack=True) as profile:
                questions.put(1)
                answers.get()
                torch.ones(1).neg()
        return "aten::neg" in [each.name for each in profile.events()]

    assert alone(body).value


@needs("gevent")
def test_under_gevent_it_stands_down_and_says_so():
    def body(rank):
        import_module("gevent.monkey").patch_all()
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", world_size=2, rank=rank)
        import_module("gevent").spawn(os.kill, os.getpid(), signal.SIGTERM).join()
        dist.barrier()
        return heard, has(record("rank_agreement").reason, "unchecked.*gevent")

    assert quiet(body, "no session", init=False) == [([1], True)] * 2


# Repairs


def test_a_repair_that_lacks_a_target_wraps_none(repair):
    def body():
        owner, name = attribute_of(repair)
        setattr(owner, name, lambda something, different: None)
        before = originals([repair])
        pghardening.enable()
        return record(repair.name).state, wrapped_now(before)

    assert alone(body, bare=(0,), env={**AFFECTED, "ONLY": repair.name}).value == ("failed", [])


def reproduced(repair, *, variables=None, first=lambda: None):
    """How the repair's own reproduction ends: unpatched, or with these variables and after `first()`."""
    if repair.name == "broadcast_overflow":
        pytest.skip("it takes minutes and 14 GB")

    def switch_on(*names):
        pghardening.disable()
        first()
        os.environ.update(variables or {"PGHARDENING": "off"})
        pghardening.enable()

    def body():
        verify._switch_on = switch_on
        return verify._attempt(repair, verify._reproduction_of(repair), is_patched=bool(variables))

    outcome = alone(body, env=AFFECTED).value
    if outcome.error_class == "Unsupported":
        pytest.skip(outcome.value)
    return outcome


def test_warn_changes_no_result(repair):
    if repair.harm is not Harm.WRONG or not verify._reproduction_of(repair).must_work:
        pytest.skip("its reproduction shows no changed result")
    unpatched = reproduced(repair)
    if unpatched.ending != "wrong":
        pytest.skip("its reproduction does not finish on stock")
    warned = reproduced(repair, variables={"PGHARDENING": "warn"})
    assert (warned.ending, warned.value) == ("wrong", unpatched.value)


@pytest.fixture(scope="session")
def backport(tmp_path_factory):
    """A copy of the package under another name. Beneath ours, it stands for a vendor's fix."""
    folder = tmp_path_factory.mktemp("vendor")
    source = Path(pghardening.__file__).parent
    for file in source.rglob("*.py"):
        copy = folder / "backport" / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(file.read_text().replace("pghardening", "backport").replace("PGHARDENING", "BACKPORT"))
    return folder


def test_a_repair_is_harmless_on_a_mended_upstream(repair, backport):
    def only(prefix):
        names = filter(None, [repair.name, repair.needs])
        return {f"{prefix}_ONLY": repair.name, **{f"{prefix}_{each.upper()}": "on" for each in names}}

    def mend():
        os.environ.update(only("BACKPORT"), BACKPORT_NCCLX_AFFECTED="1")
        sys.path.append(str(backport))
        import_module("backport")

    if not verify._reproduction_of(repair).must_work:
        pytest.skip("its reproduction shows the part that only warns")
    outcome = reproduced(repair, variables=only("PGHARDENING"), first=mend)
    assert outcome.ending == "returned", outcome


@since(2, 13)
@pytest.mark.parametrize("env", [{}, {"REDUCE_OP_GRADIENTS": "on"}])
def test_an_average_that_upstream_has_mended_is_divided_once(env):
    def body(rank):
        functional = import_module("torch.distributed.nn.functional")
        backward = functional._Reduce.backward

        def mended(ctx, gradient):
            return tuple(each if each is None else each / 2 for each in backward(ctx, gradient))

        functional._Reduce.backward = staticmethod(mended)
        pghardening.enable()
        x = torch.ones(1, requires_grad=True)
        functional.reduce(x * 1, 0, dist.ReduceOp.AVG).backward()
        return x.grad.item()

    assert quiet(body, bare=(0, 1), is_enabled_late=True, env=env) == [0.5, 0.5]
