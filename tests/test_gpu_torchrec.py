"""The TorchRec patches on CUDA with NCCL and FBGEMM's own dedup kernel, as far as `input_dist`."""

import random
from functools import partial

import pytest
import torch
from jobs import IS_EMULATED, error_of, has, host_syncs, job, needs, needs_gpu, quiet, said, values

pytestmark = [
    needs_gpu,
    needs("torchrec"),
    pytest.mark.skipif(IS_EMULATED, reason="only a real GPU runs FBGEMM's kernels"),
]


def toy():
    from pghardening.testbed import toy_recsys  # only in a rank, which must be the first to touch CUDA

    return toy_recsys


def collection(**options):
    return toy().sharded(toy().ONE_A_RANK, device="cuda", **options).module


def batch(**ids):
    return toy().batch(**ids).to(torch.device("cuda"))


def arrivals(module, features):
    """The ids that this rank's table would look up: rank 0 has `user`, and rank 1 `item`."""
    return module.input_dist(module.create_context(), features).wait().wait()[0].values().tolist()


def test_the_cpu_model_of_dedup_agrees_with_the_kernel():
    def body(rank):
        draw, differing = random.Random(0), []
        for case in range(300):
            is_valid = case % 2
            lengths = [draw.randrange(1, 4) for _ in range(3 * draw.randrange(1, 5))]
            ids = [draw.randrange(10) if is_valid else draw.randrange(-1, 14) for _ in range(sum(lengths))]
            offsets = torch.tensor([0, *lengths]).cumsum(0)
            arguments = [torch.tensor([0, 0, 10, 20]), torch.tensor([0, 2, 2, 3]), offsets, torch.tensor(ids)]
            model = toy()._unique_indices(*arguments)
            kernel = torch.ops.fbgemm.jagged_unique_indices(*(each.cuda() for each in arguments))
            for part in range(4) if is_valid else (0, 1, 3):  # of two ids that collide, either may win
                if model[part].tolist() != kernel[part].tolist():
                    differing.append((case, part))
        return differing

    assert quiet(body, world=1, gpu="nccl") == [[]]


@pytest.mark.parametrize(
    ("user", "item", "expected", "warnings"),
    [([15], [5], [[0, 0], [5, 5]], 2), ([9], [-1], [[9, 9], [-1, -1]], 0)],
    ids=["too large", "pruned"],
)
def test_an_id_that_collides_with_another_tables(user, item, expected, warnings):
    def body(rank):
        return arrivals(collection(dedup=True), batch(user=user, item=item))

    stock, patched = job(body, mode="off", gpu="nccl", grace=2), job(body, gpu="nccl")
    assert [each.value for each in stock] != expected
    assert values(patched) == expected
    assert len(said(patched)) == warnings


def test_valid_batches_arrive_unchanged_and_only_dedup_gains_a_host_sync():
    def body(rank):
        results = []
        for options in ({"dedup": True}, {}, {"bags": True}):
            module, make = collection(**options), partial(batch, user=[9, 9, rank], item=[0, 3])
            results.append((arrivals(module, make()), host_syncs(partial(arrivals, module, make()))))
        return results

    for stock, patched in zip(values(job(body, mode="off", gpu="nccl")), quiet(body, gpu="nccl")):
        assert [ids for ids, _ in stock] == [ids for ids, _ in patched]
        assert [after[1] - before[1] for before, after in zip(stock, patched)] == [1, 0, 0]


def test_keys_are_put_in_order_and_bad_lengths_refused():
    def body(rank):
        module, spoilt = collection(), batch(user=[1], item=[2])
        arrivals(module, batch(user=[1], item=[2]))
        spoilt.lengths()[0] += 1
        assert has(error_of(arrivals, module, spoilt), "add up to 3", "2 values")
        assert has(error_of(arrivals, module, batch(user=[1], other=[2])), "missing keys", "item")
        return arrivals(module, batch(item=[2], user=[1]))

    assert quiet(body, gpu="nccl") == [[1, 1], [2, 2]]
