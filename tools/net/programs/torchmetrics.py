import torch
import torchmetrics

from . import jobs, join, published


def metrics(rank, world):
    """Each rank has seen another number of samples."""
    join()
    kinds = [torchmetrics.SpearmanCorrCoef(), torchmetrics.PearsonCorrCoef(), torchmetrics.MeanSquaredError()]
    regression = torchmetrics.MetricCollection(kinds)
    accuracy = torchmetrics.Accuracy("multiclass", num_classes=5, dist_sync_on_step=True)
    curve, seen = torchmetrics.AUROC("multiclass", num_classes=5), torchmetrics.CatMetric()
    for step in range(4):
        size = 5 + 2 * rank + step
        scores, labels = torch.rand(size, 5).softmax(1), torch.randint(5, (size,))
        regression.update(scores[:, 0], scores[:, 1])
        curve.update(scores, labels)
        seen.update(scores[:, 0])
        yield accuracy(scores, labels), regression.compute(), curve.compute(), seen.compute()


PROJECT, JOBS = published("torchmetrics"), jobs(metrics)
