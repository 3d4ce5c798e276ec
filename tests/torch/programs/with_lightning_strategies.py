"""As a suite of strategies runs: a fit under each in turn. One device counts its threads."""

import copy
import os
import threading

import lightning
import torch
import torch.distributed as dist
from common import DATA, report
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer


class Model(lightning.LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.layer, self.make_optimizer = torch.nn.Linear(4, 1), optimizer

    def training_step(self, batch, _):
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=0.05)

    def on_fit_end(self):
        assert self.trainer.strategy.broadcast({"from": self.global_rank}) == {"from": 0}
        threads = torch.tensor(threading.active_count() if self.trainer.world_size == 1 else 0)
        loss = self.trainer.callback_metrics["loss_epoch"]
        report(self.all_gather(self.layer.weight), loss, threads)


def sharded(parameters, lr):
    return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=lr)


if __name__ == "__main__":
    model = Model(torch.optim.SGD)  # each fit goes on from the weights of the last
    for devices, optimizer, options in [
        (2, torch.optim.SGD, {"start_method": "spawn"}),
        (2, torch.optim.SGD, {"start_method": "fork", "find_unused_parameters": True}),
        (2, sharded, {"start_method": "fork", "static_graph": True}),
        (2, torch.optim.SGD, {"start_method": "fork", "gradient_as_bucket_view": True}),
        *[(1, torch.optim.SGD, {})] * 3,
    ]:
        environment, model.make_optimizer = dict(os.environ), optimizer
        # Spawning moves the weights to shared memory, where forked ranks would race to write them.
        model.layer = copy.deepcopy(model.layer)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=devices,
            strategy=DDPStrategy(**options),
            max_epochs=1,
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, torch.utils.data.DataLoader(DATA, 4))
        if dist.is_initialized():
            dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)
