"""PyPI's torchvision can't load its kernels beside a CPU build of torch, yet needs two of their names to import."""

import torch

if torch.version.cuda is None:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
