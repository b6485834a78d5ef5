"""The protocol between the ranks. Nothing here uses a socket, a thread, a clock or torch.

`machine.py` has the inputs of a rank's state machine, and `meeting.py` those of its start-up. An input that needs the
store is a *procedure*: a generator that yields actions and is sent their results. `io/driver.py` runs the procedures in
a job, and the tests' simulator runs them on a virtual clock. docs/how-it-works.md describes the protocol.
"""
