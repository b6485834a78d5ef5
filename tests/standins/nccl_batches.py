"""Makes the default Gloo group batch its sends and receives as NCCL does, and record them as NCCL does.

Inside a batch they return None and move nothing, and they meet only messages of other batches. The recorder lists each
part, which it never updates, and then one entry for the whole batch, which it does not call point-to-point.
"""

import json
from functools import partial

import torch
import torch.distributed as dist


class Batches:
    def __init__(self):
        self.batched, self.single = (dist.new_group()._get_backend(torch.device("cpu")) for _ in range(2))
        self.queue, self.entries, self.enqueued, self.completed = None, [], 0, 0

    def record(self, name, tensors):
        group = dist.group.WORLD
        collectives = group._get_backend(torch.device("cpu"))._get_sequence_number_for_group()
        entry = {
            "process_group": [group.group_name, ""],
            "pg_id": 0,
            "profiling_name": f"nccl:{name}",
            "collective_seq_id": collectives,
            "p2p_seq_id": self.enqueued + 1,
            "op_id": collectives,
            "is_p2p": bool(tensors),
            "input_sizes": [list(each.shape) for each in tensors],
            "input_dtypes": ["Float" for _ in tensors],
            "state": "scheduled",
            "retired": False,
        }
        self.entries.append(entry)
        return entry

    def move(self, name, arrow, tensors, peer, tag):
        if self.queue is None:
            return getattr(self.single, name)(tensors, peer, 0)
        self.record(f"{name} {dist.get_rank()}{arrow}{peer}", tensors)
        return self.queue.append(partial(getattr(self.batched, name), tensors, peer, 0))

    def start(self, device):
        self.queue = []

    def launch(self, device):
        works, self.queue = [move() for move in self.queue], None
        entry = self.record("coalesced", [])
        self.enqueued += 1
        return Work(self, works, entry)

    def dump(self, *options):
        status = {"last_completed_collective": str(self.completed), "last_enqueued_collective": str(self.enqueued)}
        return json.dumps({"entries": self.entries, "pg_status": {"0": status}})


class Work:
    def __init__(self, batches, works, entry):
        self.batches, self.works, self.entry = batches, works, entry

    def wait(self):
        while self.works:
            self.works.pop().wait()
        self.entry.update(state="completed", retired=True)
        self.batches.completed = self.entry["p2p_seq_id"]


def install():
    batches, core = Batches(), torch._C._distributed_c10d
    core.Backend.supports_coalescing = True
    core.ProcessGroup._start_coalescing = staticmethod(batches.start)
    core.ProcessGroup._end_coalescing = staticmethod(batches.launch)
    core.ProcessGroup.send = staticmethod(partial(batches.move, "send", "->"))
    core.ProcessGroup.recv = staticmethod(partial(batches.move, "recv", "<-"))
    core._dump_fr_trace_json = batches.dump
