import torch
import torch.distributed as dist
from common import INPUTS, report
from megatron.core import parallel_state, tensor_parallel

dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
torch.manual_seed(dist.get_rank())
first, second = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
x = tensor_parallel.copy_to_tensor_model_parallel_region(inputs := INPUTS.requires_grad_())
logits = tensor_parallel.reduce_from_tensor_model_parallel_region(x @ first) @ second
loss = tensor_parallel.vocab_parallel_cross_entropy(logits, torch.arange(32) % 8).mean()
loss.backward()
dist.all_reduce(loss := loss.detach(), group=parallel_state.get_data_parallel_group_gloo())
report(loss, inputs.grad, first.grad, second.grad)
