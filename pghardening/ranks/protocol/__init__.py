"""What ranks say to each other, as procedures that yield actions and are sent the results.

Nothing here has a socket, a thread, a clock or torch. `io/driver.py` runs the procedures in a job, and the tests'
simulator runs them on a virtual clock. docs/ranks.md describes the protocol.
"""
