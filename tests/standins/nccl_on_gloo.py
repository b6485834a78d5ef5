"""Makes the default Gloo group pass for an NCCL one, and treat its sends and receives as NCCL does.

They leave the group's counter alone. Inside a batch they return None, move nothing, and meet only messages of other
batches. The recorder lists each part of a batch, which it never updates, and then one entry for the whole, which it
does not call point-to-point.
"""

import json
from functools import partial

import torch
import torch.distributed as dist

import pghardening
from pghardening.calls.groups import Group


class Backend:
    def __init__(self):
        self.batched, self.single = (dist.new_group()._get_backend(torch.device("cpu")) for _ in range(2))
        self.queue, self.entries, self.enqueued, self.completed = None, [], 0, 0

    def record(self, name, tensors=(), is_p2p=False, **state):
        group = dist.group.WORLD
        entry = {
            "process_group": [group.group_name, ""],
            "pg_id": 0,
            "profiling_name": f"nccl:{name}",
            "collective_seq_id": group._get_backend(torch.device("cpu"))._get_sequence_number_for_group(),
            "p2p_seq_id": self.enqueued,
            "is_p2p": is_p2p,
            "input_sizes": [list(each.shape) for each in tensors],
            "input_dtypes": ["Float" for _ in tensors],
            "state": "scheduled",
            "retired": False,
            **state,
        }
        self.entries.append(entry)
        return entry

    def move(self, name, arrow, tensors, peer, tag):
        self.enqueued += not self.queue
        entry = self.record(f"{name} {dist.get_rank()}{arrow}{peer}", tensors, is_p2p=True)
        if self.queue is None:
            return Work(self, [getattr(self.single, name)(tensors, peer, 0)], entry)
        return self.queue.append(partial(getattr(self.batched, name), tensors, peer, 0))

    def start(self, device):
        self.queue = []

    def launch(self, device):
        works, self.queue = [move() for move in self.queue], None
        return Work(self, works, self.record("coalesced"))

    def dump(self, *options):
        status = {"last_completed_collective": str(self.completed), "last_enqueued_collective": str(self.enqueued)}
        return json.dumps({"entries": self.entries, "pg_status": {"0": status}})


class Work:
    def __init__(self, backend, works, entry):
        self.backend, self.works, self.entry = backend, works, entry

    def wait(self):
        while self.works:
            self.works.pop().wait()
        self.entry.update(state="completed", retired=True)
        self.backend.completed = self.entry["p2p_seq_id"]


def install():
    pghardening.disable()
    backend, core = Backend(), torch._C._distributed_c10d
    core.Backend.supports_coalescing = True
    core.ProcessGroup._start_coalescing = staticmethod(backend.start)
    core.ProcessGroup._end_coalescing = staticmethod(backend.launch)
    core.ProcessGroup.send = staticmethod(partial(backend.move, "send", "->"))
    core.ProcessGroup.recv = staticmethod(partial(backend.move, "recv", "<-"))
    core._dump_nccl_trace_json, torch.version.cuda = backend.dump, None
    dist.distributed_c10d._FR_SELF_RECORDING_BACKENDS = {"nccl"}  # this is the backend of torch 2.14 and before
    Group._backends_by_device = lambda group: {"cpu": "nccl"}
    pghardening.enable()
    return backend
