"""Every time constant of the checks, in seconds, with its reason."""

from __future__ import annotations


class Limits:
    def __init__(self) -> None:
        self.set_patience(1.0)

    def set_patience(self, factor: float) -> None:
        """Sets the times after which a check gives up. A healthy job waits out none of them."""
        self.patience = factor
        # A store that is silent for this long counts as down, so that a frozen one holds the job up only once.
        self.store = 2.0 * factor
        # The server stands still while it looks up a new client's name, for 5 s at each lost DNS query.
        self.first_answer = 12.0 * factor
        # The first rank to join writes the run's name a few requests later, and may meet such a standstill.
        self.founding = 15.0 * factor
        # The first voter writes its vote down in its very next request.
        self.first_vote = 15.0 * factor
        # A live peer's thread answers a question as soon as it gets the interpreter lock.
        self.answer = 1.5 * factor
        # An async call must not wait for its peers, so the gate waits only this long for their answers.
        self.async_answer = 0.4 * factor
        # A failed rank tells its peers before it exits, while its launcher may be about to stop them.
        self.telling = 1.0 * factor
        # Reading files for a peer's question, or ending a last state, gets this long, since the disk may be dead.
        self.disk = 0.5 * factor
        # A slow store may cost a job's launches this much in a row. See `slow_store_share`.
        self.slow_store_burst = 3.0 * factor
        # Rank 0 may host the store, and stays until peers that are still in the meeting have got through it.
        self.joining = 0.2 * factor
        # At the end, the watcher gets this long for a last look at the device.
        self.last_look = 0.2 * factor
        # A loader's worker notes its stack once a second, so an older note is stale.
        self.worker_note = 3.0 * factor
        # Ranks that lack the same gradients raise in the same step.
        self.same_error = 1.0 * factor
        # A peer's host may lag this far behind where a call does not wait for it, and this far at the end of the job.
        self.host_lag = 10.0 * factor
        self.last_lag = 2.0 * factor
        # torchrun asks its ranks before it passes SIGTERM on, and they have little time left to save.
        self.before_stopping = 0.5 * factor
        # `inspect` waits this long for the ranks, and this long for everything, since a person is waiting.
        self.inspection = 2.0 * factor
        self.whole_inspection = 4.5 * factor

    # The store

    usual_request = 0.015  # only the time beyond this counts as a slow store's cost
    slow_store_share = 0.02  # of a job's time that a slow store may cost in the long run
    requests_in_an_answer = 30  # that a question and its answer may take, so a slow store lengthens the wait
    contention = 0.03  # the most of a request's time that is put down to other threads' use of the interpreter
    retry = 1.0  # between two tries at a store that is down
    file_poll = 0.01  # a FileStore can't wake a waiting rank
    leave_taking = 0.05  # for the server to close first, since it logs a warning if it can't write an answer

    # Comparing ranks

    audit = 0.5  # between rounds, which is about how long a mismatch on NCCL goes unnoticed
    file_audit = 5.0  # the same on a FileStore, whose file grows with every write
    poll = 0.25  # between two looks at the device and at the job's line
    pause = 0.3  # after that long without a call, native code may have kept us from hearing of a peer's call
    silence = 10.0  # a peer that has not answered is not waited for again this soon
    aftermath = 60.0  # for this long, a verdict can explain a lost connection

    # Hangs and failures

    still = 1.0  # a rank that has launched a call more recently is making progress
    driver = 1.0  # once a driver has not answered the watcher for this long, what it said before is not relied on
    peak = 0.1  # between two readings of a GPU's peak memory, for a peer that runs out of it
    gathering = 0.1  # ranks that fail together have all failed by then
    failing = 10.0  # for this long after a failed wait, peers may be gone and are not waited for
    report_reuse = 30.0  # a report also explains the waits that fail this soon after it
    roll_delay = 0.5  # a healthy start is over by then, and never calls the roll
    contradiction = 5.0  # ranks that contradict each other will never meet, so that is reported this early
    restart = 60.0  # the longest wait for the peers on a store that was used before
    launcher_probe = 5.0  # for a connection to the rendezvous address, which tells whether anything listens

    # Last states

    last_state = 0.5  # between two writes in a small job, which is how far a state lags behind a death
    set_up = 60.0  # a job that has taken no step yet has probably made its own folders by then
    clock_skew = 0.5  # between hosts, with the delay of one write
    unflushed = 60.0  # a network file system may show another host's writes this late

    # Training

    pace_window = 2.0  # steps are judged together once they span this long, so that noise averages out
    pace_change = 2.0  # a rank must seem slow, or well again, for this long
    least_loss = 0.005  # of a step, below which a slow rank is not worth a message
    line_renewal = 40.0  # the samples of a rank's lines are all replaced in this time
    other_shards = 600.0  # the other ranks get this long to save their shards after rank 0


LIMITS = Limits()
