"""Sums one column across ranks. Stock Gloo returns wrong numbers, and overwrites the other column."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
matrix = torch.tensor([[1.0, 7.0], [2.0, 7.0]])
dist.all_reduce(matrix[:, 0])
if dist.get_rank() == 0:
    print(f"got {matrix.tolist()}, want [[2.0, 7.0], [4.0, 7.0]]")
dist.destroy_process_group()
