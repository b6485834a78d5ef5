"""Megatron-Core's reductions, parameter groups and token offsets."""

import copy
import inspect
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from jobs import alone, has, job, needs, quiet, record, said, values

pytestmark = needs("megatron")
if find_spec("megatron"):
    import numpy
    from megatron.core import parallel_state
    from megatron.core.datasets import indexed_dataset
    from megatron.core.optimizer import distrib_optimizer
    from megatron.core.tensor_parallel import mappings

    optimizer = import_module("megatron.core.optimizer.optimizer")


def tensor_parallel():
    """The arguments that choose the group."""
    if "group" in inspect.signature(mappings._reduce).parameters:
        return [dist.group.WORLD]
    parallel_state.initialize_model_parallel(2)
    return []


def test_strided_tensors_are_reduced():
    def body(rank):
        group, grid = tensor_parallel(), torch.arange(6.0).view(2, 3)
        for view in (torch.t, lambda each: each[:, ::2], lambda each: each[0].expand(2, 3)):
            out = mappings.reduce_from_tensor_model_parallel_region(view(grid * (1 + rank)), *group)
            assert out.equal(view(3 * grid))
        x = torch.ones(3, requires_grad=True)
        mappings.copy_to_tensor_model_parallel_region(x, *group).sum().backward()
        return x.grad.tolist(), record("megatron_reduce").state

    outcomes = job(body)
    for gradient, state in values(outcomes):
        assert gradient == [2] * 3
        assert len(said(outcomes)) == (2 if state == "active" else 0)
    assert all(has(each, r"rank \d", r"shape \[3, 2\]", r"strides \[1, 3\]") for each in said(outcomes))


def test_other_reductions_are_as_they_were():
    def body(rank):
        group, x = tensor_parallel(), torch.ones(2, 3)
        assert mappings._reduce(x, *group) is x
        if group:
            view = x.t()
            assert mappings._reduce(view, dist.new_subgroups(1)[0]) is view
        return x.sum().item()

    assert quiet(body, mode="strict") == [12, 12]


def adam(*overrides):
    """One step on, with a different gradient in each group."""
    usual = {"wd_mult": 1.0, "lr_mult": 1.0, "is_expert_parallel": False, "is_decoupled_lr": False, "max_lr": 0.1}
    made = torch.optim.Adam([{"params": [torch.zeros(1)], **usual, **each} for each in overrides])
    for number, group in enumerate(made.param_groups, 1):
        group["params"][0].grad = torch.full((1,), 10.0 * number)
    made.step()
    return made


def load(kind, old, new):
    """The real classes' constructors need a GPU."""
    parallel_state.set_pipeline_model_parallel_world_size(1)  # 0.13 asks
    wrapper, state = kind.__new__(kind), copy.deepcopy(old.state_dict())
    wrapper.optimizer, wrapper.grad_scaler = new, None
    wrapper.config = SimpleNamespace(fp16=False)
    wrapper.ddp_config = SimpleNamespace(use_megatron_fsdp=False, use_custom_fsdp=False)
    if kind is distrib_optimizer.DistributedOptimizer:
        state = {"optimizer": {"param_groups": [{**group, "step": 1} for group in state["param_groups"]]}}
        for group in state["optimizer"]["param_groups"]:
            del group["params"]
    wrapper.load_state_dict(state)
    return new


def settings(made):
    return [{key: group[key] for key in group.keys() - {"params", "step"}} for group in made.param_groups]


@pytest.fixture(params=["plain", "distributed"])
def kind(request):
    module = optimizer if request.param == "plain" else distrib_optimizer
    if not hasattr(optimizer, "param_group_identifier_keys") or (
        module is distrib_optimizer and "make_needed_groups" not in inspect.getsource(module)
    ):
        pytest.skip("this release loads groups in their order")
    return optimizer.FP32Optimizer if module is optimizer else distrib_optimizer.DistributedOptimizer


def test_groups_keep_their_settings(kind):
    def body():
        for overrides in (
            [{}, {"eps": 0.5}],
            [{}, {}],
            [{}, {"max_lr": 0.5, "lr": 0.5}, {"wd_mult": 0.0}, {"start_wd": 0.3}],
            [{"betas": (0.5, 0.6)}, {"wd_mult": 0.0}, {}],
        ):
            old = adam(*overrides)
            new = load(kind, old, adam(*overrides))
            assert settings(new) == settings(old)
            moments = [new.state[group["params"][0]]["exp_avg"] for group in new.param_groups]
            assert moments == [each["exp_avg"] for each in old.state.values()]

        def epsilons(saved, current):
            old, new = (adam(*({"eps": eps} for eps in each)) for each in (saved, current))
            return [group["eps"] for group in load(kind, old, new).param_groups]

        # Where the groups come with their state, that would stay in the old order.
        assert epsilons([0.1, 0.2], [0.2, 0.1]) == [0.2, 0.2 if kind is optimizer.FP32Optimizer else 0.1]
        assert epsilons([0.1, 0.2], [0.1]) == [0.1]
        assert epsilons([0.1, 0.2], [0.2, 0.3]) == [0.2, 0.2]  # as upstream

    repair, warning = said([alone(body)])
    assert has(repair, "rank 0", "parameter group 0", "'eps'")
    assert has(warning, "can't tell which", r"groups \[1\]")


def test_distinct_groups_load_in_silence(kind):
    def body():
        old = adam({}, {"wd_mult": 0.0})
        return settings(load(kind, old, adam({"wd_mult": 0.0}, {}))) == settings(old)[::-1]

    outcome = alone(body, mode="strict")
    assert outcome.value
    assert not said([outcome])


def corpus(dtype, length):
    """Two sequences that each end in 7, in a sparse file."""
    with indexed_dataset._IndexWriter("corpus.idx", dtype) as index:
        index.write([length, length], None, [0, 2])
    with open("corpus.bin", "wb") as data:
        for end in (length, 2 * length):
            data.seek((end - 1) * dtype().itemsize)
            data.write(dtype(7).tobytes())
    return indexed_dataset.IndexedDataset("corpus")


def test_far_tokens():
    def body():
        length = 2**30 + 1
        for dtype in (numpy.uint16, numpy.int32):
            dataset = corpus(dtype, length)
            for offset in (numpy.int32(length - 1), numpy.uint32(length - 1), numpy.array(length - 1, "int32")):
                assert dataset.get(1, offset).tolist() == dataset.get(0, offset=offset, length=1).tolist() == [7]
            assert [(len(each), int(each[-1])) for each in dataset[:2]] == [(length, 7)] * 2

    if numpy.__version__ < "2":
        pytest.skip("this NumPy multiplies in 64 bits")
    (message,) = said([alone(body)])
    assert has(message, "offset 1073741824 as int32")


def test_near_tokens():
    def body():
        dataset = corpus(numpy.int32, 3)
        return [each.tolist() for each in (dataset.get(1, numpy.int32(1)), dataset.get(0), dataset[1], *dataset[:1])]

    outcome = alone(body, mode="strict")
    assert outcome.value == [[0, 7]] + [[0, 0, 7]] * 3
    assert not said([outcome])
