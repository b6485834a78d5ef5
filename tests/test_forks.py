"""Ranks whose paths part. Each fault runs again with its message's fix applied. tools/net has the frameworks."""

import pytest
import torch
import torch.distributed as dist
from jobs import has, job, quiet, refused, said, since
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

from pghardening.core import bytecode, frameworks, paths
from pghardening.core.paths import Frame
from pghardening.peers.analysis import fork_causes, skipped_modules
from pghardening.peers.analysis.forks import Fork, Side
from pghardening.peers.records.calls import Module
from pghardening.peers.records.trails import Counts, Trail

pytestmark = since(2, 4)


def evaluate():
    dist.all_gather([torch.ones(2), torch.ones(2)], torch.ones(2))


def train(batches=6, epochs=2, after_step=lambda step: None, after_epoch=evaluate, skips=lambda step: False):
    model = DDP(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = DataLoader(torch.rand(batches, 2) + dist.get_rank())
    for _ in range(epochs):
        for step, batch in enumerate(loader):
            if not skips(step):
                model(batch).sum().backward()
                optimizer.step()
            if after_step(step):
                return
        after_epoch()


def a_call_alone(rank, is_mended):
    train(after_step=lambda step: step == 3 and (rank == 0 or is_mended) and evaluate())


def a_call_alone_between_epochs(rank, is_mended):
    train(after_epoch=lambda: (rank == 0 or is_mended) and evaluate())


def a_short_loader(rank, is_mended):
    train(batches=4 if rank or is_mended else 6)


def an_early_stop(rank, is_mended):
    def stops(step):
        flag = torch.tensor(float(rank == 0 and step == 3))
        dist.all_reduce(flag) if is_mended else None
        return flag.item()

    train(after_step=stops)
    evaluate()


def a_skipped_batch(rank, is_mended):
    train(after_step=lambda step: evaluate(), skips=lambda step: step == 4 and (rank == 1 or is_mended))


FAULTS = {
    a_call_alone: ["rank 0 has called `evaluate`, and rank 1 has not", "after step 4", "backward pass of step 5"],
    a_call_alone_between_epochs: ["Fix: call `evaluate` on every rank, not only on rank 0[^\n]*ranks.\n"],
    a_short_loader: ["the loader of rank 1 ran out after 4 batches, and that of rank 0 has given 5", "Fix: give every"],
    an_early_stop: ["rank 0 has left the training loop, and rank 1 has not", "Fix: decide to stop on every rank"],
    a_skipped_batch: ["rank 1 has called `evaluate` during a backward pass of rank 0", "skip. If there is none"],
}


@pytest.mark.parametrize("program", FAULTS)
def test_the_paths_name_the_cause_and_its_fix_works(program):
    refused(lambda rank: program(rank, False), "Their paths part in", *FAULTS[program])
    quiet(lambda rank: program(rank, True))


def test_a_shape_is_blamed_where_the_paths_agree_though_the_ranks_train_by_different_ways():
    def gather(step):
        dist.all_reduce(torch.ones(1 + (step == 3 and dist.get_rank())))

    def body(rank):
        if rank:
            train(after_step=gather)
        else:
            train(after_step=gather)

    refused(body, "their sizes differ", "Fix: give every rank the same shape")


def test_a_deadlock_between_groups_names_the_call_that_one_rank_makes_alone():
    def body(rank):
        group = dist.new_group(timeout=dist.default_pg_timeout / 600)

        def save():
            dist.barrier(group)

        train(after_step=lambda step: rank == 0 and step == 3 and save())

    (outcome, _) = job(body, grace=0, unawaited=[1])
    assert has(outcome.value, "rank 0 has called `save`, and rank 1 has not", "deadlock"), outcome


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(3))

    def forward(self, x, idle, runs_on_no_rows):
        for at, module in enumerate(self.experts):
            if at != idle:
                x = module(x)
            elif runs_on_no_rows:
                x = x + module(x[:0]).sum()
        return x.sum()


@since(2, 8)
@pytest.mark.parametrize("idle", [1, 2])
def test_a_skipped_module_is_named_and_running_it_on_no_rows_works(idle):
    def body(rank, is_mended=False):
        torch.manual_seed(0)
        model, mesh = Experts(), dist.device_mesh.init_device_mesh("cpu", (2,))
        for each in (*model.experts, model):
            dist.fsdp.fully_shard(each, mesh=mesh)
        for step in range(4):
            model(torch.ones(1, 2) + rank, idle if (rank, step) == (1, 3) else None, is_mended).backward()

    refused(body, f"`experts.{idle}` runs on rank 0, and is skipped on rank 1", "zero rows")
    quiet(lambda rank: body(rank, is_mended=True))


@since(2, 8)
def test_a_private_model_and_other_names_on_one_rank_are_no_skipped_module():
    def body(rank):
        own = [dist.new_group([each]) for each in range(2)][rank]
        if rank == 0:
            dist.fsdp.fully_shard(torch.nn.Linear(1, 1), mesh=dist.DeviceMesh.from_group(own, "cpu"))
        torch.manual_seed(0)
        model, mesh = torch.nn.Sequential(torch.nn.Linear(2, 2)), dist.device_mesh.init_device_mesh("cpu", (2,))
        dist.fsdp.fully_shard(model[0], mesh=mesh)
        model = dist.fsdp.fully_shard(model if rank else torch.nn.Sequential(model), mesh=mesh)
        for _ in range(2):
            model(torch.ones(1, 2) + rank).sum().backward()

    quiet(body)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (Module("vision", 1, None), Module("text", 2, 1), "`vision` runs on rank 0, and is skipped on rank 1"),
        (Module("a", 1, None), Module("b", 2, None), "they run different modules: `a`, `b`"),
        (Module("a", 1, None, True), Module("b", 2, None, True), "backward passes reach different modules"),
    ],
)
def test_a_module_is_called_skipped_only_on_evidence(first, second, words):
    assert words in skipped_modules.explain({0: first, 1: second})[0]


def test_a_scheduler_that_is_not_stepped_is_told_from_settings_that_differ():
    def body(rank, first_rate, is_stepped):
        model = DDP(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), first_rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(8):
            model(torch.ones(2) * (rank + step)).sum().backward()
            optimizer.step()
            scheduler.step() if is_stepped else None

    (settings,) = said(job(lambda rank: body(rank, 0.1 + rank, True)))
    assert has(settings, r"set differently: \[0.1\] on rank 0; \[1.1\]", "Fix: give every rank the same settings")
    (scheduler,) = said(job(lambda rank: body(rank, 0.1, rank == 0)))
    assert has(scheduler, "though they began equal", "Fix: step the scheduler on every rank")
    quiet(lambda rank: body(rank, 0.1, True))


# In one process

USER = Frame("<module>", "train.py", 40)
LOOP = Frame("Trainer.loop", "trainer.py", 20, "transformers", [10])


def side(rank, *frames, **more):
    return Side([rank], Trail([USER, *frames], [USER, LOOP], **more))


def within(function):
    return Frame(function, "trainer.py", 99, "transformers")


def test_a_rank_outside_a_frameworks_loop_gets_the_fix_in_its_words():
    left = side(0, LOOP._replace(line=30, loops=[]), within("finalize"), is_new=True, counts=Counts(3))
    fork = Fork([side(1, LOOP, within("get_batches"), counts=Counts(3)), left])
    cause = fork_causes.of_calls(fork)
    assert (cause.headline, cause.suspects) == ("rank 0 has left the training loop, and rank 1 has not", [0])
    assert "With Transformers, set `control.should_training_stop`" in cause.fix
    assert fork.lines() == [
        "  Their paths part in train.py:40 > Trainer.loop:",
        "    rank 1  trainer.py:20 > get_batches  after step 3",
        "    rank 0  trainer.py:30 > finalize  after step 3",
    ]


def test_the_user_is_not_told_to_call_what_a_framework_has_called():
    saving = side(0, LOOP._replace(line=22), within("save"), is_new=True)
    cause = fork_causes.of_calls(Fork([saving, side(1, LOOP, within("backward"), is_in_backward=True)]))
    assert "called `save`" in cause.headline and "same settings" in cause.fix and "call `save`" not in cause.fix


def test_a_rank_between_epochs_is_not_said_to_have_left_the_loop():
    epochs, batches = LOOP._replace(loops=[10]), LOOP._replace(line=12, loops=[10, 11])
    saving = Trail([USER, epochs, within("_hooks"), within("Checkpoint.save")], [USER, batches], Counts(8, 4))
    training = Trail([USER, batches, within("backward")], [USER, batches], Counts(8, 1), is_in_backward=True)
    cause = fork_causes.of_calls(Fork([Side([0], saving), Side([1], training)]))
    assert cause.headline == "rank 0 has called `Checkpoint.save` during a backward pass of rank 1"
    assert "as many collectives on each" in cause.fix


def test_a_librarys_function_with_hidden_collectives_gets_its_own_advice():
    generating = side(1, LOOP._replace(line=21), Frame("GenerationMixin.generate", "utils.py", 9, "transformers"))
    logging = side(0, LOOP, within("log"))
    assert has(fork_causes.with_advice("look.", Fork([logging, generating])), "synced_gpus=True.*Otherwise, look")
    assert fork_causes.with_advice("look.", Fork([logging, side(1, LOOP, within("save"))])) == "look."


def test_an_evaluation_through_ddp_on_one_rank_is_told_to_call_the_module():
    def body(rank, is_mended=False):
        model = DDP(torch.nn.BatchNorm1d(2))
        for step in range(5):
            model(torch.rand(3, 2) + rank).sum().backward()
            evaluate()
            if (rank, step) == (0, 3):
                (model.module if is_mended else model)(torch.rand(3, 2))
            dist.barrier()

    refused(body, "on one rank alone call `model.module`")
    quiet(lambda rank: body(rank, is_mended=True))


def test_the_last_batch_is_not_blamed_for_a_later_dimension():
    outcomes = refused(lambda rank: dist.all_reduce(torch.ones(4, 5 + rank)), "pad the dimension that differs")
    assert not has(outcomes, "last batch")


def test_without_evidence_no_side_is_blamed():
    sides = [side(rank, LOOP._replace(line=20 + rank), within("gather")) for rank in range(2)]
    assert fork_causes.of_calls(Fork(sides)) is None
    assert fork_causes.of_an_absence(Fork(sides), is_moving_on=True) is None


def test_a_framework_outranks_the_one_that_it_is_built_on():
    assert frameworks.among(["accelerate", "transformers", ""]).name == "Transformers"
    assert not frameworks.among(["torch"]).sentence(frameworks.among([]).timeout)


def loops(flag):
    for _ in range(2):
        try:
            while flag:
                flag = abs(0)
        except ValueError:
            pass
    try:
        abs(1)
    except ValueError:
        abs(0)
    return abs(2)


def test_loops_are_read_from_the_bytecode():
    first = loops.__code__.co_firstlineno
    depths = [len(bytecode.loops_round(loops.__code__, first + line)) for line in (3, 4, 8, 11)]
    assert depths == [2, 2, 0, 0] or depths == [1, 2, 0, 0]


def test_equal_stacks_share_a_path_even_under_eval():
    first, second = (eval("paths.current()", {"paths": paths}) for _ in range(2))
    assert first is second and first is not paths.current()
