"""A pipeline must end as its stages do in one process."""

import pytest
import torch
import torch.distributed as dist
from checkpointing import heard, stock
from jobs import has, host_syncs, job, needs_gpu, quiet, refused, said, since, values
from torch.nn.functional import mse_loss

from pghardening.core.upstream import torch_release

pipelining = pytest.importorskip("torch.distributed.pipelining")

IS_NEW = torch_release() >= (2, 13)
SINGLE = ["GPipe", "1F1B"]
LOOPED = ["Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble"]
V_SHAPED = ["ZBVZeroBubble", "DualPipeV"]
KINDS = SINGLE + LOOPED + V_SHAPED if IS_NEW else SINGLE


def linear():
    return torch.nn.Linear(3, 3)


def batch(rows=8):
    return torch.rand(2, rows, 3, generator=torch.Generator().manual_seed(rows))


def close(ours, theirs):
    return all(torch.allclose(a.float(), b.float(), atol=1e-5) for a, b in zip(ours, theirs))


class Pipeline:
    """This rank's stages, and beside them the whole model as one process runs it."""

    def __init__(self, kind="GPipe", make=linear, count=4, prepare=lambda model: None, static=False, **options):
        rank = dist.get_rank()
        self.places = [rank] if kind in SINGLE else [rank, 3 - rank if kind in V_SHAPED else rank + 2]
        self.count, self.length = count, 2 * len(self.places)
        self.model, self.whole = self.build(make, prepare), self.build(make, prepare)
        example = torch.ones(8 // count, 3)
        shapes = {} if IS_NEW else {"input_args": example}
        if static:
            shapes = {"input_args": example.requires_grad_(), "output_args": example}
        self.stages = [
            pipelining.PipelineStage(self.model[at], at, self.length, torch.device("cpu"), **shapes)
            for at in self.places
        ]
        stages = self.stages[0] if kind in SINGLE else self.stages
        self.schedule = getattr(pipelining, f"Schedule{kind}")(stages, count, loss_fn=mse_loss, **options)

    def build(self, make, prepare):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(make() for _ in range(self.length)))
        prepare(model)
        return model

    def run(self, rows=8, method="step", **options):
        x, y = batch(rows)
        target = y if self.length - 1 in self.places else None
        return getattr(self.schedule, method)(*[x] * (0 in self.places), target=target, **options)

    def step(self, **options):
        self.run(**options)
        for x, y in zip(*(each.chunk(self.count) for each in batch())):
            (mse_loss(self.whole(x), y) / (self.count if torch_release() >= (2, 7) else 1)).backward()
        return self

    def eval(self):
        self.run(method="eval")
        return self

    def apply(self):
        torch.optim.SGD(self.model.parameters(), 0).step()
        return self

    def zero_grad(self, **options):
        self.model.zero_grad(**options)
        self.whole.zero_grad(**options)
        return self

    def is_right(self):
        def state(model):
            stages = [model[at] for at in self.places]
            gradients = [each.grad for stage in stages for each in stage.parameters()]
            whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in gradients]
            return whole + [each for stage in stages for each in stage.buffers()]

        return close(state(self.model), state(self.whole))


def as_on_stock(make):
    """Returns the message that the pipeline from `make` draws, having checked that its gradients are stock's."""

    def gradients():
        stages = make().stages
        found = [each.grad for stage in stages for each in stage.submod.parameters()]
        return [each if each is None else getattr(each, "_local_tensor", each).tolist() for each in found]

    with stock():
        unpatched = gradients()
    with heard() as messages:
        assert gradients() == unpatched
    return " ".join(messages)


def speakers(outcomes):
    return sorted({each[len("pghardening[") :].partition("]")[0] for each in said(outcomes)})


# Gradients


@since(2, 13)
def test_gradients_that_are_divided_again_are_warned_of():
    def tie(model):
        model[3].weight = model[0].weight

    def closure_and_then_eval():
        pipeline = Pipeline()
        optimizer = torch.optim.SGD(pipeline.stages[0].submod.parameters(), 0.1)
        for _ in range(2):
            optimizer.step(lambda: (optimizer.zero_grad(), pipeline.step()))
            pipeline.eval()
        return pipeline

    def penalise(model):
        sum(each.pow(2).sum() for each in model.parameters()).backward()

    def body(rank):
        for kind in KINDS:
            assert has(as_on_stock(lambda kind=kind: Pipeline(kind).step().step()), "before this step by 4", "=False")
        assert has(as_on_stock(lambda: Pipeline(prepare=penalise).step()), "before this step")
        assert has(as_on_stock(lambda: Pipeline().step().eval().step()), "before this step")
        assert has(as_on_stock(lambda: Pipeline().step().eval().apply()), r"in eval\(\)")
        assert not as_on_stock(closure_and_then_eval)
        assert not as_on_stock(lambda: Pipeline().step().apply().step())  # as for weights that no optimizer holds
        return as_on_stock(lambda: Pipeline("ZBVZeroBubble", prepare=tie).step())

    first, second = values(job(body))
    assert has(first, "two stages share") and not second


def sharded(pipeline):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))["dp"]
    for stage in pipeline.stages:
        fully_shard(stage.submod, mesh=mesh)
    return pipeline


@since(2, 13)
def test_fsdp_gradients_that_the_trial_drops_are_warned_of():
    def made(kind="1F1B"):
        return sharded(Pipeline(kind, scale_grads=False))

    def warmed():
        pipeline = made()
        pipeline.stages[0].submod(batch()[0]).sum().backward()
        return pipeline.step()

    def body(rank):
        assert has(as_on_stock(warmed), "trial_drops_grads", "from before this step")
        for make in (lambda: made().step().eval().step().apply(), lambda: made("LoopedBFS").step().eval().apply()):
            assert has(as_on_stock(make), "trial_drops_grads", r"from before eval\(\)")
        assert not as_on_stock(lambda: made().step().apply().eval().step())
        assert not as_on_stock(lambda: made().step().eval().step())  # it may have applied them by hand

    values(job(body))


@since(2, 13)
def test_correct_loops_are_silent_and_give_the_same_bits():
    def body(rank):
        ended = [Pipeline(kind).step().zero_grad().step().zero_grad(set_to_none=False).step() for kind in KINDS]
        ended.append(Pipeline(static=True).step())
        for pipeline in (Pipeline(), sharded(Pipeline())):
            pipeline.step().run(method="eval")
            ended.append(pipeline.zero_grad().step())
        compensated = Pipeline().step()
        for each in compensated.stages[0].submod.parameters():
            each.grad.mul_(4)
        ended += [compensated.step(), Pipeline().step().apply().eval().zero_grad().step()]
        last_scales = Pipeline(scale_grads=False).step().step()
        last_scales.schedule.scale_grads = True
        by_hand = Pipeline(scale_grads=False).step().step()
        by_hand.stages[0].scale_grads(4)
        ended += [last_scales.step(), by_hand]
        if torch_release() >= (2, 16):
            ended.append(sharded(Pipeline()).step(finalize_gradients=False).step())
        gradients = [[each.grad for each in pipeline.stages[0].submod.parameters()] for pipeline in ended]
        bits = [[getattr(each, "_local_tensor", each).tolist() for each in stage] for stage in gradients]
        return [pipeline.is_right() for pipeline in ended], bits

    results = quiet(body, mode="strict")
    assert results == quiet(body, bare=(0, 1))
    assert all(all(right) for right, _ in results)


@since(2, 13)
@needs_gpu
def test_a_step_adds_no_host_sync():
    def body(rank):
        layer, x = linear().cuda(), torch.ones(8, 3, device="cuda")
        schedule = pipelining.ScheduleGPipe(pipelining.PipelineStage(layer, 0, 1, x.device), 4, loss_fn=mse_loss)
        schedule.step(x, target=x)
        layer.zero_grad(set_to_none=False)
        return host_syncs(lambda: schedule.step(x, target=x))

    assert quiet(body, world=1, gpu="nccl") == [0]


# Shapes


@since(2, 13)
@pytest.mark.parametrize(
    ("kind", "static", "sizes", "facts"),
    [
        ("GPipe", False, [7], [r"float32\[1, 3\] for microbatch 4 of 4 of the batch \[7, 3\]", r"float32\[2, 3\]"]),
        ("1F1B", True, [8, 12], [r"float32\[3, 3\] for microbatch 1 of 4 of the batch \[12, 3\]"]),
        ("Interleaved1F1B", False, [12, 8], [r"stage 0 is float32\[2, 3\]", r"sized for float32\[3, 3\]"]),
        ("ZBVZeroBubble", False, [8, 4], [r"batch \[4, 3\]"]),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(kind, static, sizes, facts):
    def body(rank):
        pipeline = Pipeline(kind, static=static)
        for rows in sizes:
            pipeline.zero_grad().run(rows)

    refused(body, "microbatch_shapes", "rank 0", "drop_last", *facts)


@since(2, 13)
def test_too_few_rows_are_explained_on_both_ends():
    refused(lambda rank: Pipeline().run(3), "3 rows of the", "4 microbatches", everywhere=True)


@since(2, 13)
def test_inputs_may_vary_if_what_travels_does_not():
    class Pooled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.mean(1) if x.dim() == 3 else x)

    def body(rank):
        pipeline = Pipeline(make=lambda: Pooled(3, 3))
        for length in (5, 2):
            pipeline.zero_grad().schedule.step(*[torch.ones(8, length, 3)] * (1 - rank), target=batch()[1])

    quiet(body, mode="strict")


@since(2, 13)
def test_a_traced_pipeline():
    def body(rank):
        torch.manual_seed(0)
        model, (x, y) = torch.nn.Sequential(linear(), linear()), batch()
        pipe = pipelining.pipeline(model, (x[:2],), split_spec={"1": pipelining.SplitPoint.BEGINNING})
        schedule = pipelining.ScheduleGPipe(pipe.build_stage(rank, torch.device("cpu")), 4, loss_fn=mse_loss)
        schedule.step(target=y) if rank else schedule.step(x)
        got = pipe.get_stage_module(rank).get_parameter(f"{rank}.bias").grad
        return close([got], torch.autograd.grad(mse_loss(model(x), y), model[rank].bias))

    assert values(job(body)) == [True, True]


# The trial forward, and hooks


class Normed(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.norm = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.InstanceNorm1d(3, track_running_stats=True))

    def forward(self, x):
        return self.norm(super().forward(x).t()[None]).sum() * 0 + super().forward(x)


class Counting(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("rows_seen", torch.tensor(0))

    def forward(self, x):
        self.rows_seen = self.rows_seen + len(x)
        return super().forward(x)


class Cached(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.is_filled = False
        self.register_buffer("table", torch.zeros(3))

    def forward(self, x):
        if not self.is_filled:
            self.is_filled = True
            self.table.fill_(2)
        return super().forward(x) * self.table


def hooked(hook):
    def register(module, inputs):
        if inputs[0].requires_grad:
            inputs[0].register_hook(hook)

    layer = linear()
    layer.register_forward_pre_hook(register)
    return layer


def test_the_trial_leaves_no_trace():
    outcomes = job(lambda rank: [kind for kind in KINDS if not Pipeline(kind, Normed).step().is_right()])
    assert values(outcomes) == [[], []]
    assert speakers(outcomes) == ["trial_buffers"] * (torch_release() < (2, 16))


def test_a_buffer_of_the_jobs_own_is_only_warned_of():
    def body(rank):
        return Pipeline(make=Counting).step().stages[0].submod.rows_seen.item()

    outcomes = job(body)
    assert values(outcomes) == [10, 10]
    assert [has(each, "trial_buffers", "'rows_seen'", "output_args") for each in said(outcomes)] == [True, True]


@since(2, 13)
def test_a_hook_that_is_registered_once_stays():
    class Once(torch.nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            if x.requires_grad and self.calls <= 5:  # the trial, and the first step
                x.register_hook(lambda gradient: gradient / 2)
            return super().forward(x)

    assert values(
        job(lambda rank: as_on_stock(lambda: Pipeline(make=lambda: Once(3, 3)).step().zero_grad().step()))
    ) == ["", ""]


def test_hooks_do_not_pile_up():
    def body(rank):
        pipelines = {kind: Pipeline(kind, lambda: hooked(lambda gradient: gradient / 2)) for kind in KINDS[:4]}
        return [kind for kind, each in pipelines.items() if not each.step().zero_grad().step().is_right()]

    outcomes = job(body)
    assert values(outcomes) == [[], []]
    assert speakers(outcomes) == ["stale_input_hooks"] * (torch_release() < (2, 16))


def test_caches_and_hooks_that_only_look_are_silent():
    def body(rank):
        # torch 2.16 itself empties such a cache.
        makers = (Cached if torch_release() < (2, 16) else linear, lambda: hooked(lambda gradient: None))
        return [Pipeline(make=make).step().zero_grad().step().is_right() for make in makers]

    assert quiet(body, mode="strict") == [[True, True]] * 2
