import torch
from vector_quantize_pytorch import LFQ, ResidualVQ, VectorQuantize

from . import jobs, join, published


def codebooks(rank, world):
    """K-means and the revival of dead codes sample from batches of different lengths."""
    join()
    options = {"dim": 8, "codebook_size": 16, "kmeans_init": True, "kmeans_iters": 3, "threshold_ema_dead_code": 2}
    residual = ResidualVQ(num_quantizers=3, quantize_dropout=True, **options)
    cosine = VectorQuantize(use_cosine_sim=True, **options)
    for quantizer in (VectorQuantize(**options), cosine, residual, LFQ(dim=8, codebook_size=16)):
        for _ in range(3):
            yield tuple(quantizer(torch.randn(1, 19 + 4 * rank, 8)))
        yield quantizer.state_dict()


PROJECT, JOBS = published("vector-quantize-pytorch"), jobs(codebooks)
