"""The protocol in the simulator. A failing seed is the bug report."""

import random

import pytest
from simulator import Job, all_reduce, all_to_all

from pghardening.ranks.protocol import report
from pghardening.ranks.protocol.channel import LOG_LENGTH

SEEDS = range(60)


def two_groups(world):
    return lambda rank: {"world": range(world), f"parity{rank % 2}": range(rank % 2, world, 2)}


def random_program(seed, world, has_mistake):
    """Loops with rare branches, changing sizes and changing splits. Returns it, and the rank that errs."""
    plan = random.Random(seed)
    culprit, wrong_at = plan.randrange(world), plan.randrange(80) if has_mistake else None
    loop = [plan.choice(["steady", "steady", "parity", "varying", "splits"]) for _ in range(plan.randrange(1, 5))]

    def program(rank):
        draw, own = random.Random(seed), random.Random(seed * 100 + rank)
        for step in range(80):
            kind, off = (
                loop[step % len(loop)] if draw.random() < 0.95 else "varying",
                (rank, step) == (culprit, wrong_at),
            )
            rows = [[draw.randrange(5) for _ in range(world)] for _ in range(world)]
            size = draw.randrange(2, 9) if kind == "varying" else 1
            yield own.choice([0, 0, 0.001, 0.02, 0.4 * (own.random() < 0.2)])
            if kind == "splits":
                expected = [row[rank] + (off and sender == (rank + 1) % world) for sender, row in enumerate(rows)]
                yield "world", all_to_all(rows[rank], expected)
            else:
                yield f"parity{rank % 2}" if kind == "parity" and world > 3 else "world", all_reduce(size + 100 * off)

    return program, culprit


def run(seed, backend, has_mistake, **options):
    world = 2 + seed % 5
    program, culprit = random_program(seed, world, has_mistake)
    job = Job(world, backend, seed, groups_of=two_groups(world), **options).start(program).advance(300)
    assert all(rank.ending for rank in job.ranks), f"seed {seed}: a wait never ended"
    return job, culprit


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize(
    "options", [{}, {"mode": "strict"}, {"loss": 0.05}, {"bare": (0,)}, {"latency": 0.05}], ids=str
)
def test_no_correct_job_is_accused(backend, options):
    for seed in SEEDS[::3]:
        job, _ = run(seed, backend, False, **options)
        assert (job.errors(), job.logs) == ([], []), f"seed {seed}"


@pytest.mark.parametrize(("backend", "mode"), [("gloo", "on"), ("gloo", "strict"), ("nccl", "on"), ("nccl", "strict")])
def test_every_mismatch_is_found_and_gloo_never_meets_one(backend, mode):
    for seed in SEEDS:
        job, _ = run(seed, backend, True, mode=mode)
        assert any("disagree" in each.get("problem", "") for each in job.errors()), f"seed {seed}"
        assert not job.aborts, f"seed {seed}"
        assert mode == "on" or any(each.get("is_stopped") for each in job.errors()), f"seed {seed}"


def steady(steps, odd=None, at=None, pause=0.05):
    def program(rank):
        for step in range(steps):
            yield "world", all_reduce(1 + ((rank, step) == (odd, at)))
            yield pause

    return program


@pytest.mark.parametrize("options", [{"loss": 0.05}, {"bare": (0,)}, {"bare": (2,)}], ids=str)
def test_a_mismatch_is_found_through_lost_connections_and_beside_an_unpatched_rank(options):
    for seed in SEEDS[::3]:
        job = Job(4, "nccl", seed, **options).start(steady(300, odd=3, at=40)).advance(60)
        assert "rank 3 " in job.logs[0][2]["problem"], f"seed {seed}"
        assert job.logs[0][2]["suspects"] == [3] or "loss" in options


def test_on_nccl_the_report_takes_seconds_and_a_steady_loop_never_waits():
    job = Job(8, "nccl").start(steady(400, odd=5, at=200)).advance(60)
    assert job.logs[0][0] - 200 * 0.05 < 2
    assert job.waited == 8  # each rank's first call


def test_a_mismatch_that_has_left_the_logs_is_still_reported():
    job = Job(2, "nccl").start(steady(4 * LOG_LENGTH, odd=1, at=5, pause=1e-5)).advance(60)
    assert "details are no longer known" in job.errors()[0]["problem"]


def test_splits_between_distant_ranks_of_a_large_group():
    def program(rank):
        for step in range(40):
            yield "world", all_to_all([1] * 70, [1 + ((rank, step, sender) == (66, 9, 40)) for sender in range(70)])
            yield 0.1

    job = Job(70, "nccl").start(program).advance(60)
    assert "rank 40 sends 1 element to rank 66, which expects 2" in job.logs[0][2]["problem"]


def test_a_restart_meets_the_keys_of_the_attempt_before():
    for seed in SEEDS[::6]:
        first, _ = run(seed, "gloo", True)
        # A run has a name of its own, but even without one, old calls and leads must accuse nobody.
        stale = {key: value for key, value in first.store.items() if key.split("/")[1] in ("call", "lead")}
        job = Job(first.world, "gloo", seed, groups_of=first.groups_of, store=stale)
        job.start(random_program(seed + 1, first.world, False)[0]).advance(300)
        assert [rank.ending for rank in job.ranks] == ["returned"] * job.world, f"seed {seed}"


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_rank_is_named(backend, victim):
    def program(rank):
        yield from steady(20)(rank)
        yield "die" if rank == victim else ("world", all_reduce(1))
        yield 100

    job = Job(4, backend).start(program).advance(200)
    findings = job.errors() or [finding for _, _, finding in job.logs if finding["kind"] == "stall"]
    assert [each["suspects"] for each in findings] == [[victim]] * (3 if backend == "gloo" else 1)


def test_a_stall_is_logged_once_at_half_of_its_own_groups_timeout():
    def program(rank):
        for group in ("world", "hasty"):
            yield 20 * (rank == 1)
            yield group, all_reduce(1)
            yield 20 * (rank != 1) + 2

    job = Job(3, "nccl", groups_of=lambda rank: dict.fromkeys(("world", "hasty"), range(3)))
    for rank in job.ranks:
        rank.node.channels["hasty"].timeout = 10
    job.start(program).advance(100)
    (time, _, stall), (_, _, end) = job.logs
    assert "of group hasty has waited" in stall["problem"]
    assert 27 <= time < 29
    assert "completed" in end["problem"]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_keys_and_memory_are_bounded(backend):
    def program(rank):
        for step in range(3 * LOG_LENGTH):
            yield "world", all_reduce(step)
            yield 0.01

    job = Job(2, backend).start(program).advance(1000)
    assert len(job.store) < 500
    assert len(job.ranks[0].node.channels["world"].log) == LOG_LENGTH


def test_the_load_on_nccl_does_not_grow_with_the_call_rate():
    slow, fast = (Job(4, "nccl").start(steady(round(10 / pause), pause=pause)).advance(9) for pause in (0.1, 0.001))
    assert sum(fast.requests.values()) == pytest.approx(sum(slow.requests.values()), rel=0.1)


def test_the_load_of_a_large_job():
    """benchmarks/scale.py runs 16,384 ranks."""
    job = Job(2048, "nccl").start(steady(12, odd=1777, at=10, pause=1)).advance(30)
    assert max(job.requests[second] for second in range(6, 10)) < 2000
    assert job.logs[0][2]["suspects"] == [1777]


def test_a_report_on_ten_thousand_ranks_fits_a_screen():
    world = 10_000

    def snapshot(rank):
        call = {"channel": f"c{rank % 50}", "position": 1, "members": [[0, world, 1]], "title": "barrier #2 of a group"}
        call.update(details=["", f"train.py:{rank}", ""], seconds=60, is_blocked=True, is_last=True, holds_up=True)
        process = {"stack": [f"train.py:{rank} in step"] * 6, "notes": [], "host": f"host{rank // 8}"}
        place = {"positions": {call["channel"]: 2} if rank % 3 else {}, "calls": [call] if rank % 3 else []}
        return {**process, **place, "idle": 60, "is_busy": False, "has_failed": False}

    states = {rank: {"host": f"host{rank // 8}"} for rank in range(world)}
    lines = report.lay_out({rank: snapshot(rank) for rank in range(5, world)}, states, world, "")["lines"]
    assert len(lines) <= 34
    assert max(map(len, lines)) < 220
    assert lines[-1] == "  ranks 0-4 (host0) did not answer: dead or frozen"
