import torch
from accelerate import Accelerator
from common import DATA, report

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(4, 1)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(DATA, 4)
)
for x, y in loader:
    optimizer.zero_grad()
    accelerator.backward(loss := torch.nn.functional.mse_loss(model(x), y))
    optimizer.step()
accelerator.wait_for_everyone()
report(*model.parameters(), accelerator.gather(loss.detach()), accelerator.reduce(loss, "mean"))
accelerator.end_training()
