"""Mistakes in a job's set-up. Each draws one warning and changes no number, and its correct twin draws none."""

import fcntl
import math
import pickle
from collections import UserDict
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
from jobs import HINTS, after, has, job, needs_gpu, needs_torchscript, quiet, refused, said, signal, since, values
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info, random_split

pytestmark = since(2, 13)
ROWS = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))


def net():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))


def fsdp2(model, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)), **options)


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def own_batches(count=12):
    return ROWS[dist.get_rank() :: 2].chunk(24)[:count]


def train(model, batches=None, optimizer=None):
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), 0.05, foreach=False), []
    for batch in own_batches() if batches is None else batches:
        optimizer.zero_grad()
        losses.append(model(batch).square().mean())
        losses[-1].backward()
        optimizer.step()
    return [each.item() for each in losses]


class Stream(IterableDataset):
    def __init__(self, is_split):
        self.batches, self.is_split = own_batches(), is_split

    def __iter__(self):
        return iter(self.batches[get_worker_info().id :: 2] if self.is_split else self.batches)


def ranks_read_the_same(is_wrong):
    return train(DDP(net()), ROWS.chunk(12) if is_wrong else [ROWS] * 12)  # one constant batch is a benchmark


def workers_read_the_same(is_wrong):
    return train(DDP(net()), DataLoader(Stream(not is_wrong), None, num_workers=2))


def each_rank_splits(is_wrong):
    training, _ = random_split(ROWS, [72, 24], torch.Generator().manual_seed(dist.get_rank() * is_wrong))
    return train(DDP(net()), DataLoader(training, 4, sampler=DistributedSampler(training)))


def optimizer_before_sharding(is_wrong):
    model = net()
    early = torch.optim.SGD(model.parameters(), 0.05)
    return train(fsdp2(model), optimizer=early if is_wrong else None)


def buffer_after_to_empty(is_wrong):
    model = net()
    model.register_buffer("inv_freq", torch.arange(9.0), persistent=False)
    model.to("meta").to_empty(device="cpu").load_state_dict(net().state_dict())
    if not is_wrong:
        model.inv_freq.data.copy_(torch.arange(9.0) + 0.5)
    return train(DDP(model))


def tie_after_to_empty(is_wrong):
    with torch.device("meta"):
        model = net()
    model[1].weight = model[0].weight
    model.to_empty(device="cpu").load_state_dict(net().state_dict())
    if not is_wrong:
        model[1].weight = model[0].weight
    return train(DDP(model))


def buffers_in_two_orders(is_wrong):
    model = net()
    for name in sorted(["near", "far"], reverse=bool(is_wrong and dist.get_rank())):
        model.register_buffer(name, torch.ones(2))
    return train(DDP(model))


def sharded_modules_in_two_orders(is_wrong):
    model = net()
    layers = list(model)[:: -1 if is_wrong and dist.get_rank() else 1]
    model.forward = lambda batch: sum(layer(batch) for layer in layers)
    [fsdp2(each) for each in (*layers, model)]
    return train(model)


def unfrozen_after_the_wrap(is_wrong):
    model = net()
    model[0].requires_grad_(not is_wrong)
    return train(DDP(model).requires_grad_(True), own_batches(24))


def root_left_unsharded(is_wrong):
    model = net()
    fsdp2(model[0])
    return train(model if is_wrong else fsdp2(model))


def shards_change_under_a_gathered_copy(wrap):
    def body(is_wrong):
        model = wrap(net())
        shard = next(model.parameters())
        with torch.no_grad():
            model(ROWS)
            if not is_wrong and wrap is fsdp2:
                model.reshard()
            elif not is_wrong:
                model._handle.reshard(True)
            shard += 1
            return model(ROWS).sum().item()

    return body


def zero_state_of_an_earlier_step(is_wrong):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    optimizer.consolidate_state_dict()
    train(model, optimizer=optimizer)
    if not is_wrong:
        optimizer.consolidate_state_dict()
    return dist.get_rank() or len(optimizer.state_dict()["state"])


def shards_clipped_alone(is_wrong):
    model = fsdp1(net())
    model(ROWS).sum().backward()
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0 if is_wrong else math.inf).item()


def shards_scaled_alone(is_wrong):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    model, scaler = fsdp1(net()), (torch.amp.GradScaler if is_wrong else ShardedGradScaler)("cpu")
    scaler.scale(model(ROWS).mean()).backward()
    scaler.step(torch.optim.SGD(model.parameters(), 0.1))


class Slow:
    """While it is being pickled, its file is open."""

    def __init__(self, *awaited):
        self.awaited = awaited

    def __reduce__(self):
        signal(f"saving{dist.get_rank()}")
        for name in self.awaited:
            after(name)
        return int, ()


def one_path(is_wrong):
    with open("lock", "w") as lock:
        if not is_wrong:
            fcntl.flock(lock, fcntl.LOCK_EX)
        torch.save(Slow(*["saving0", "saving1"] * is_wrong), "last.pt")


def shards_of_rank_0_alone(is_wrong):
    weights = fsdp2(net()).state_dict()
    if not (is_wrong and dist.get_rank()):
        torch.save(weights, f"model{dist.get_rank()}.pt")


MISTAKES = [
    (ranks_read_the_same, "same_data", "ranks 0, 1 computed identical gradients", "DistributedSampler"),
    (workers_read_the_same, "same_data", "2 workers", "get_worker_info"),
    (optimizer_before_sharding, "stale_optimizer", "before fully_shard at test_setup.py", "`0.weight`"),
    (buffers_in_two_orders, "paired_by_position", "rank 0 has `far`, rank 1 has `near`"),
    (sharded_modules_in_two_orders, "paired_by_position", "rank 0 has `0`, rank 1 has `1`"),
    (unfrozen_after_the_wrap, "replica_drift", "unfrozen or added after the wrap", "`0.weight`"),
    (root_left_unsharded, "replica_drift", "no FSDP module holds them", "`1.weight`"),
    (shards_change_under_a_gathered_copy(fsdp2), "stale_weights", r"reshard\(\)"),
    (shards_change_under_a_gathered_copy(fsdp1), "stale_weights", r"_handle\.reshard"),
    (shards_clipped_alone, "local_norms", r"model\.clip_grad_norm_"),
]
PATTERNS = [
    (each_rank_splits, "dataset_order", "different indices", "generator="),
    (buffer_after_to_empty, "never_filled", "`inv_freq`"),
    (tie_after_to_empty, "never_filled", "`0.weight` and `1.weight` were tied"),
    (zero_state_of_an_earlier_step, "stale_weights", "12 steps ago"),
    (shards_scaled_alone, "local_norms", "ShardedGradScaler"),
    (one_path, "one_file", r"ranks 0, 1 save to /.*last\.pt"),
    (shards_of_rank_0_alone, "one_file", "rank 0 has saved its shards"),
]


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda each: each[0].__name__)
def test_one_warning_and_stocks_numbers_and_no_word_once_it_is_mended(mistake):
    program, name, *facts = mistake
    outcomes = job(lambda rank: program(True))
    assert values(outcomes) == quiet(lambda rank: program(True), mode="off")
    assert [has(each, rf"^pghardening\[{name}\]", *facts) for each in said(outcomes)] == [True], said(outcomes)
    quiet(lambda rank: program(False), mode="strict")


@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda each: each[0].__name__)
def test_a_hint_speaks_only_when_hints_are_on(pattern):
    program, name, *facts = pattern
    outcomes = job(lambda rank: program(True), env=HINTS)
    assert values(outcomes) == quiet(lambda rank: program(True))
    assert {has(each, rf"^pghardening\[{name}\]", *facts) for each in said(outcomes)} == {True}, said(outcomes)
    quiet(lambda rank: program(False), mode="strict")


def test_strict_raises_and_one_process_is_left_alone():
    refused(lambda rank: ranks_read_the_same(True), "same_data", mode="strict")
    refused(lambda rank: optimizer_before_sharding(True), "stale_optimizer", mode="strict", everywhere=True)
    quiet(lambda rank: buffer_after_to_empty(True), world=1, mode="strict")


class Unreadable(list):
    def __getitem__(self, index):
        raise AssertionError("this could have drawn a random number")


class Bag:
    def __getattr__(self, name):
        raise (AttributeError if name.startswith("__") else KeyError)(name)


def compiled_clipping(rank):
    model = DDP(net())
    train(model)
    torch.compile(lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0), backend="eager", fullgraph=True)()


def a_scripted_part_and_an_average_that_is_filled_later(rank):
    model = torch.nn.Sequential(torch.jit.script(torch.nn.Linear(4, 4)))
    average = torch.nn.Sequential(net(), torch.jit.script(torch.nn.GELU())).to_empty(device="cpu")
    train(DDP(model))
    average[0].load_state_dict(net().state_dict())


def a_buffer_that_gets_the_memory_of_its_twin(rank):
    class Recycling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return args[0].clone() if function is torch.empty_like else function(*args, **(kwargs or {}))

    model = net()
    model.register_buffer("inv_freq", torch.arange(9.0), persistent=False)
    with Recycling():  # as a caching allocator may
        model.to_empty(device="cpu")
    model.load_state_dict(net().state_dict())
    model.inv_freq.data.copy_(torch.arange(9.0))
    train(DDP(model))


def one_worker_repeats_each_sample_and_the_other_has_none(rank):
    class Echo(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from () if torch.utils.data.get_worker_info().id else ROWS.repeat_interleave(2, 0)

    list(DataLoader(Echo(), None, num_workers=2))


def workers_that_share_a_long_part_of_each_batch(rank):
    class Episodes(IterableDataset):
        def __iter__(self):
            for episode in range(3):
                yield [episode] * 100, episode * 2 + get_worker_info().id

    class LongEpisodes(Episodes):
        def __iter__(self):
            return ((shared * 50, own) for shared, own in super().__iter__())

    class ByKey(Episodes):
        def __iter__(self):
            return ({f"sample{own}": shared} for shared, own in super().__iter__())

    class Opaque(Episodes):
        def __iter__(self):
            return (UserDict(shared=shared, own=Fraction(own)) for shared, own in super().__iter__())

    class Sparse(Episodes):
        def __iter__(self):
            return ((shared[0], torch.eye(1, 9999).roll(7 + own), ROWS[:1, 2]) for shared, own in super().__iter__())

    for kind in (Episodes, LongEpisodes, ByKey, Opaque, Sparse):
        list(DataLoader(kind(), None, num_workers=2))


def a_list_with_its_own_indexing_and_a_dict_that_holds_itself(rank):
    class Model(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch["rows"])

    batch = {"rows": ROWS, "augmented": Unreadable([1, 2]), "bag": Bag()}
    batch.update({at: {"parent": batch} for at in range(1000)})
    train(DDP(Model(4, 4)), [batch] * 2)
    torch.save(batch, f"batch{rank}.pt")


def each_rank_evaluates_its_own_modules_once_all_are_gathered(rank):
    model = net()
    [fsdp2(each, reshard_after_forward=False) for each in (*model, model)]
    with torch.no_grad():
        model(ROWS)
        for layer in list(model)[:: -1 if rank else 1]:
            layer(ROWS)
    torch.ones(1, requires_grad=True).backward()  # at which the orders are compared


def a_group_of_its_own_shares_a_batch(rank):
    shared, own = dist.new_group(), [dist.new_group([each]) for each in range(2)][rank]
    model = DDP(net(), process_group=own)
    for each in model.parameters():
        each.register_hook(lambda gradient: dist.all_reduce(gradient.clone(), group=shared))
    train(model, ROWS.chunk(12))


def a_load_between_two_evaluations(rank):
    model = fsdp1(net())
    with torch.no_grad():
        model(ROWS)
        model.load_state_dict(net().state_dict())
        model(ROWS)


@pytest.mark.parametrize(
    "body",
    [
        compiled_clipping,
        pytest.param(a_scripted_part_and_an_average_that_is_filled_later, marks=needs_torchscript),
        a_load_between_two_evaluations,
        a_group_of_its_own_shares_a_batch,
        each_rank_evaluates_its_own_modules_once_all_are_gathered,
        a_buffer_that_gets_the_memory_of_its_twin,
        one_worker_repeats_each_sample_and_the_other_has_none,
        workers_that_share_a_long_part_of_each_batch,
        a_list_with_its_own_indexing_and_a_dict_that_holds_itself,
    ],
)
def test_programs_that_look_like_a_mistake(body):
    quiet(body, mode="strict")


def test_a_load_that_meets_a_save_names_the_writer():
    def body(rank):
        dist.barrier()
        if rank == 0:
            torch.save(Slow("never"), "best.pt")
        after("saving0")
        torch.load("best.pt")

    refused(body, r"best\.pt, which rank 0 still has open", "barrier", absent=[0])


def test_a_load_may_fall_back_from_weights_only_while_its_file_is_open():
    def body(rank):
        with open(f"own{rank}.pt", "wb") as file:
            torch.save(Fraction(1, 3), file)
            file.flush()
            with pytest.raises(pickle.UnpicklingError):
                torch.load(file.name, weights_only=True)
            return torch.load(file.name, weights_only=False)

    assert quiet(body, mode="strict") == [Fraction(1, 3)] * 2


@needs_gpu
def test_the_same_batches_and_an_unfilled_buffer_on_the_gpu():
    def body(rank):
        model = net().to("meta")
        model.register_buffer("inv_freq", torch.ones(9, device="meta"), persistent=False)
        model.to_empty(device="cuda").load_state_dict(net().state_dict())
        train(DDP(model), ROWS.cuda().chunk(12))

    assert has(said(job(body, gpu="nccl", env=HINTS)), "same_data", "`inv_freq`")
