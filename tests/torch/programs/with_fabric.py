import lightning
import torch
from common import DATA, report

fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
model = torch.nn.Linear(4, 1)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
for x, y in fabric.setup_dataloaders(torch.utils.data.DataLoader(DATA, 4)):
    optimizer.zero_grad()
    fabric.backward(loss := torch.nn.functional.mse_loss(model(x), y))
    optimizer.step()
report(*model.parameters(), fabric.all_gather(loss), fabric.all_reduce(loss.detach()))
