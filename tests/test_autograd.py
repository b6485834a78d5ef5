"""Gradients through collectives must equal those of all ranks in one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as through
from jobs import after, has, job, needs_gpu, quiet, refused, said, signal, since, unlock_the_driver, values

from pghardening.core.upstream import torch_release
from pghardening.peers import job as peers

Op = dist.ReduceOp
IS_NEW = torch_release() >= (2, 13)  # Gloo has AVG and reduce_scatter


def draw(seed, *shape):
    """Few values, so that there are ties and zeros."""
    return torch.randint(-1, 3, shape, generator=torch.Generator().manual_seed(seed)).double()


def all_to_all(x, group):
    outputs = [[torch.empty_like(row) for row in x]] if torch_release() > (1, 10) else []
    return torch.stack(through.all_to_all(*outputs, list(x), group))


def collectives(members, root, op=Op.SUM, fold=torch.sum):
    """By name: the call on one rank, and each member's output from all the inputs."""
    at, size = members.index(root), len(members)

    def only_root(output):
        return [output if each == root else None for each in members]

    table = {
        "all_reduce": (lambda x, g: through.all_reduce(x, op, g), lambda xs: [fold(xs, 0)] * size),
        "reduce": (lambda x, g: through.reduce(x, root, op, g), lambda xs: only_root(fold(xs, 0))),
    }
    if IS_NEW:
        table["reduce_scatter"] = (
            lambda x, g: through.reduce_scatter(torch.empty_like(x[0]), list(x), op, g),
            lambda xs: list(fold(xs, 0)),
        )
    if fold is torch.sum:
        table.update(
            broadcast=(lambda x, g: through.broadcast(x, root, g), lambda xs: [xs[at]] * size),
            gather=(lambda x, g: torch.stack(through.gather(x, root, g)), only_root),
            scatter=(lambda x, g: through.scatter(list(x), root, g), lambda xs: list(xs[at])),
            all_gather=(lambda x, g: torch.stack(through.all_gather(x, g)), lambda xs: [xs] * size),
            all_to_all=(all_to_all, lambda xs: list(xs.transpose(0, 1))),
        )
    if fold is torch.sum and torch_release() > (1, 10):
        table["all_to_all_single"] = (
            lambda x, g: through.all_to_all_single(torch.empty_like(x), x, group=g),
            lambda xs: list(xs.transpose(0, 1)),
        )
    return table


def wrong(table, members, group=None, turned=(), twice=False):
    """The names whose value or gradient is wrong here. The ranks in `turned` get a transposed gradient."""
    me = members.index(dist.get_rank())

    def loss(output, member):
        output = output.transpose(-1, -2) if member in turned else output
        flat = output.reshape(-1)
        return ((flat.pow(2) if twice else flat) * draw(50 + member, output.numel())).sum()

    def derive(total, x):
        (first,) = torch.autograd.grad(total, x, create_graph=twice)
        return torch.autograd.grad(first.pow(2).sum(), x)[0] if twice else first

    names = []
    for name, (call, model) in table.items():
        xs = torch.stack([draw(each, len(members), 3, 4) for each in members]).requires_grad_()
        x, outputs = xs[me].detach().requires_grad_(), model(xs)
        want = derive(sum(loss(out, each) for out, each in zip(outputs, members) if out is not None), xs)[me]
        output = call(x, group)
        got = derive(loss(output, members[me]) * (outputs[me] is not None), x)
        if not torch.allclose(got, want) or not (outputs[me] is None or torch.allclose(output, outputs[me])):
            names.append(name)
    return names


def only(name):
    return {"ONLY": name}


@pytest.mark.parametrize("env", [{}, only("subgroup_gradients")])
def test_every_function_on_subgroups(env):
    def body(rank):
        names = []
        for members in ([1, 2], [0, 2]):
            group = dist.new_group(members)
            for root in members * (rank in members):
                for twice in (False, True):
                    names += wrong(collectives(members, root), members, group, twice=twice)
        return names

    outcomes = job(body, world=3, env=env)
    assert values(outcomes) == [[]] * 3
    announced = said(outcomes)
    assert all(has(each, "subgroup_gradients", "broadcast from rank") for each in announced)
    assert bool(announced) == ((1, 10) < torch_release() < (2, 16)) or (2, 13) < torch_release() < (2, 16)


@since(2, 13)
def test_an_average_is_only_warned_of_by_default():
    def body(rank):
        return wrong(collectives([0, 1], 1, Op.AVG, torch.mean), [0, 1])

    outcomes = job(body)
    assert values(outcomes) == values(job(body, mode="off")) == [["reduce", "reduce_scatter"]] * 2
    assert has(said(outcomes), "ReduceOp.AVG", "PGHARDENING_REDUCE_OP_GRADIENTS=on")


@since(2, 13)
@pytest.mark.parametrize("env", [{}, only("reduce_op_gradients")])
def test_averages_and_their_second_derivatives(env):
    def body(rank):
        table = collectives([0, 1, 2], 1, Op.AVG, torch.mean)
        return [wrong(table, [0, 1, 2], twice=twice) for twice in (False, True)]

    outcomes = job(body, world=3, env={**env, "REDUCE_OP_GRADIENTS": "on"})
    assert values(outcomes) == [[[], []]] * 3
    assert [has(each, "reduce_op_gradients", "reduce with ReduceOp.AVG") for each in said(outcomes)] == [True] * 3


@pytest.mark.parametrize(("name", "fold"), [("MAX", "amax"), ("MIN", "amin"), ("PRODUCT", "prod")])
def test_other_ops_keep_upstreams_gradient_and_the_advice_is_right(name, fold):
    def body(rank):
        x = torch.tensor([1.0 + rank], requires_grad=True)
        (upstreams,) = torch.autograd.grad(through.all_reduce(x, getattr(Op, name)), x)
        advised = {
            name: (
                lambda x, group: getattr(torch.stack(through.all_gather(x)), fold)(0),
                lambda xs: [getattr(xs, fold)(0)] * 2,
            )
        }
        return upstreams.item(), wrong(advised, [0, 1])

    outcomes = job(body, bare=(1,))
    assert values(outcomes) == [(1, [])] * 2
    assert [has(each, f"ReduceOp.{name} at test_autograd.py", rf"\.{fold}\(0\)") for each in said(outcomes)] == [True]


@pytest.mark.parametrize("env", [{}, only("gradient_strides")])
@pytest.mark.parametrize("name", ["broadcast", "gather", "reduce", "all_gather"])
def test_transposed_gradients(env, name):
    def body(rank):
        table = collectives([0, 1], 0)
        return wrong({name: table[name]}, [0, 1], turned=[0]), [
            wrong(table, [0, 1], turned=each) for each in ([1], [0, 1])
        ]

    outcomes = job(body, env=env)
    assert values(outcomes) == [([], [[], []])] * 2
    assert has(said(outcomes[:1]), "gradient_strides", "permuted")


@pytest.mark.parametrize("bare", [(), (1,)])
def test_a_gradient_that_is_transposed_on_every_rank_is_silent(bare):
    table = {"broadcast": collectives([0, 1], 0)["broadcast"]}
    assert quiet(lambda rank: wrong(table, [0, 1], turned=[0, 1]), bare=bare) == [[], []]


@pytest.mark.parametrize("bare", [(), (1,)])
def test_correct_calls_are_silent_and_meet_an_unpatched_rank(bare):
    def body(rank):
        names = wrong(collectives([0, 1], 1), [0, 1]) + wrong(collectives([0, 1], 0), [0, 1], twice=True)
        if IS_NEW:
            names += wrong({"average": collectives([0, 1], 0, Op.AVG, torch.mean)["all_reduce"]}, [0, 1])
        x = torch.tensor([1.0 + rank], requires_grad=True)
        shift = through.all_reduce(x, Op.MAX).detach()
        torch.stack(through.all_gather((x - shift).expand(2, 3))).backward(torch.ones(2, 2, 3))
        alone = [dist.new_group([each]) for each in range(2)][rank]
        through.all_reduce(x, Op.MAX, alone).backward()
        return names, x.grad.item()

    assert quiet(body, mode="strict", bare=bare) == [([], 13)] * 2


@since(2, 4)
def test_graph_breaks_stay_as_they_are():
    def body(rank):
        x = torch.ones(2, requires_grad=True)
        try:
            return torch._dynamo.explain(lambda x: through.all_reduce(x * 2).sin())(x).graph_count
        except RuntimeError as error:
            return "not supported" in str(error)

    assert quiet(body, world=1) == quiet(body, world=1, bare=(0,))


@needs_gpu
def test_premul_sum_and_all_gather_base_on_nccl():
    def body(rank):
        op, x = dist._make_nccl_premul_sum(0.25), torch.ones(2, 3, device="cuda", requires_grad=True)
        through.reduce(x, 0, op).sum().backward()
        through.reduce_scatter(torch.empty_like(x), [x], op).sum().backward()
        through._all_gather_base(torch.empty_like(x), x).backward(torch.ones(3, 2, device="cuda").t())
        return x.grad.unique().tolist()

    assert values(job(body, world=1, gpu="nccl")) == [[1.5]]


@needs_gpu
@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("factors", [(0.5, 0.5), (0.25, 0.75)])
def test_premul_sum_is_warned_of_only_if_the_factors_differ(factors, late):
    def body(rank):
        x = torch.ones(2, device="cuda", requires_grad=True)
        unlock_the_driver()
        dist.barrier()
        if rank == late:  # on NCCL, a host can finish backward before its peer has begun forward
            after("backward")
        for step in (1, 2):  # a factor may change from step to step
            through.all_reduce(x, dist._make_nccl_premul_sum(factors[rank] * step)).sum().backward()
        signal("backward")
        return x.grad.tolist()

    outcomes = job(body, gpu="nccl")
    assert values(outcomes) == [[3, 3]] * 2
    assert [has(each, r"\[0.\d+, [01].\d+\]") for each in said(outcomes)] == [True] * (len(set(factors)) - 1)


@needs_gpu
def test_premul_factors_are_compared_after_the_first_step_too_and_by_value():
    def with_factors(factor_of):
        def body(rank):
            x = torch.ones(2, device="cuda", requires_grad=True)
            for step in range(4):
                loss = through.all_reduce(x, dist._make_nccl_premul_sum(factor_of(rank, step))).sum()
                for _ in range(2):
                    loss.backward(retain_graph=True)

        return body

    assert len(said(job(with_factors(lambda rank, step: 0.5 + rank * step), gpu="nccl"))) == 1
    quiet(with_factors(lambda rank, step: torch.tensor([0.1], device="cuda") if rank else 0.1), gpu="nccl")


# FSDP2


def sharded_gradients(used, names="abc", frozen=(), zeros=False):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Experts(torch.nn.Module):
        def forward(self):
            return sum(getattr(self, names[at]).sum() for at in used)

    model = Experts()
    for at, name in enumerate(names):
        setattr(model, name, torch.nn.Parameter(torch.ones(2), requires_grad=at not in frozen))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    if zeros:
        model.set_reduce_scatter_unused_params(True)
    model().backward()
    return [None if each.grad is None else each.grad.to_local().item() for each in model.parameters()]


@since(2, 13)
def test_fsdp_labels_differ_only_if_the_parameters_do():
    def body(rank):
        texts = []
        peers.labelled = lambda label: iter([label.purpose and texts.append(label.purpose)])
        many = [f"p{at}" for at in range(400)]
        sharded_gradients([0], names=["abc", "xyz"][rank])
        sharded_gradients([0, 1, 2])
        sharded_gradients([rank])
        sharded_gradients([*range(0, 390, 2), 398 + rank], names=many)
        return texts

    first, second = quiet(body, "no session", env=only("fsdp_unused_params"))
    assert [ours == theirs for ours, theirs in zip(first, second)] == [True, True, False, False]
    assert len(set(first)) == 3 and max(map(len, first)) < 160


@since(2, 13)
def test_fsdp_correct_jobs_are_silent():
    def body(rank):
        return [
            sharded_gradients([0, 2], names=["abc", "xyz"][rank]),
            sharded_gradients([0], frozen=[1 + rank]),
            sharded_gradients([rank], zeros=True),
        ]

    assert quiet(body, mode="strict") == [[[1, None, 1], [1, None, None], [0.5, 0.5, 0]]] * 2


@since(2, 13)
@pytest.mark.parametrize("used", [([0], [1]), ([0, 1, 2], [0])])
def test_fsdp_ranks_that_use_different_parameters_are_refused(used):
    facts = "rank_agreement", "unused or frozen", "index 1, 2", r"0 \* parameter", "has not used `"
    refused(lambda rank: sharded_gradients(used[rank]), *facts)
