import torch
from ring_attention_pytorch import RingTransformer, tree_attn_decode

from . import jobs, join, published, samples


def attention(rank, world):
    """The sequence is padded to fill the ring, and each rank has another batch size."""
    join()
    ring = {"ring_attn": True, "striped_ring_attn": True, "ring_seq_size": 8, "bucket_size": 8}
    model = RingTransformer(num_tokens=11, dim=8, depth=1, heads=2, dim_head=4, causal=True, **ring)
    for _ in range(3):
        logits = model(torch.randint(11, (1 + rank, 8 * world - 3)))
        logits.square().mean().backward()
        yield logits, [each.grad for each in model.parameters()]
    yield tree_attn_decode(samples(1, 2, 1, 4), samples(1, 2, 7, 4), samples(1, 2, 7, 4), use_triton=False)


PROJECT, JOBS = published("ring-attention-pytorch"), jobs(attention)
