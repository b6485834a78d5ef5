"""What the session tells patches."""

from __future__ import annotations

from ..core.patch import Event

OPENED = Event()  # the session has just begun
# The session is about to end. Listeners get the exception that is propagating, if any, and whether it is uncaught.
ENDING = Event()
POLLED = Event()  # a few times a second, on our own thread
# A listener gets the id of the thread whose stack goes into a snapshot, and may return lines to follow that stack.
OBSERVED = Event()
# A listener gets the topic and the subject of a question, on a thread of its own, and may return the answer.
QUESTIONED = Event()
# On a thread that has made the rank's latest calls, and that an error is ending. Listeners get the error.
THREAD_FAILING = Event()
MEASURED = Event()  # a listener may return numbers for `metrics()`, by name
REJECTED = Event()  # listeners get the error that a launch has raised
# While the session `tells_of_reductions`: listeners get the tensors that are about to be summed, and their channel.
REDUCING = Event()
