import torch
from common import report
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (32, 8))]
arguments = TrainingArguments(
    "checkpoints",
    use_cpu=True,
    ddp_backend="gloo",
    optim="sgd",
    learning_rate=0.1,
    num_train_epochs=1,
    per_device_train_batch_size=4,
    report_to=[],
)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
trainer.train()
report(*model.parameters(), torch.tensor(trainer.evaluate()["eval_loss"]))
