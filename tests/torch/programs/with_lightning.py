import lightning
import torch
from common import DATA, report


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, _):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False
)
loader = torch.utils.data.DataLoader(DATA, 4)
trainer.fit(model := Model(), loader, loader)
(metrics,) = trainer.validate(model, loader)
report(*model.parameters(), torch.tensor(metrics["val_loss"]))
