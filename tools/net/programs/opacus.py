import torch
from opacus import PrivacyEngine
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel

from . import jobs, join, network, published, samples


def private_training(rank, world):
    """Poisson sampling gives each rank another batch size at each step."""
    join()
    model = DifferentiallyPrivateDistributedDataParallel(network())
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(samples(60, 7)), batch_size=12),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    for (batch,) in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        yield list(model.parameters())


PROJECT, JOBS = published("opacus"), jobs(private_training)
