"""As a suite of metrics runs: two lasting workers, in which each case synchronises its states."""

import torch
import torch.distributed as dist
import torchmetrics as tm
from common import free_port, report
from torchmetrics.utilities.distributed import gather_all_tensors

CLASSES = {"task": "multiclass", "num_classes": 5}


def cases(rows):
    """Metrics whose states are summed, compared and joined, each with one batch."""
    scores, labels, (x, y) = torch.rand(rows, 5), torch.arange(rows) % 5, torch.randn(2, rows)
    for kind in tm.Accuracy, tm.F1Score, tm.AUROC, tm.ConfusionMatrix, tm.CalibrationError:
        yield kind(**CLASSES), (scores, labels)
    for kind in tm.MeanSquaredError, tm.PearsonCorrCoef, tm.R2Score, tm.KendallRankCorrCoef:
        yield kind(), (x, y)
    for kind in tm.SumMetric, tm.MeanMetric, tm.MaxMetric, tm.MinMetric, tm.CatMetric:
        yield kind(), (x,)
    yield tm.MeanAbsoluteError(dist_sync_on_step=True), (x, y)
    yield tm.retrieval.RetrievalMAP(), (scores[:, 0], labels > 2, labels % 2)


def work(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    results = []
    for repeat in range(10):
        for metric, batch in cases(10 + repeat + 3 * rank):
            results += [metric(*batch), metric.compute()]
        results += gather_all_tensors(torch.rand(rank + 1, 3 - rank))
        results += gather_all_tensors(torch.rand(4, 6)[:, ::2])
    report(*results)
    dist.destroy_process_group()  # a thread of Gloo's that outlives Python aborts the process


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (free_port(),), 2)
