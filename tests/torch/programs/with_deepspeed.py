import deepspeed
import torch
from common import DATA, report

deepspeed.init_distributed("gloo")
model = torch.nn.Linear(4, 1)
config = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    "zero_allow_untested_optimizer": True,
}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
engine, _, loader, _ = deepspeed.initialize(
    model=model, optimizer=optimizer, training_data=DATA, config=config
)
for x, y in loader:
    engine.backward(torch.nn.functional.mse_loss(engine(x), y))
    engine.step()
report(*model.parameters())
