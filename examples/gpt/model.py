"""A tiny GPT, as layers that each take their parameters as one flat vector."""

import itertools
import math

import torch
import torch.nn.functional as F


class Batch:
    """Documents packed end to end, with no padding. Each token predicts the next."""

    def __init__(self, documents):
        documents = [torch.tensor(d, dtype=torch.long) for d in documents or [[0]]]
        self.inputs = torch.cat([d[:-1] for d in documents])
        self.targets = torch.cat([d[1:] for d in documents])
        self.lengths = [len(d) - 1 for d in documents]
        self.positions = torch.cat([torch.arange(n) for n in self.lengths])


class GPT:
    def __init__(self, vocab, context, width=32, depth=2, heads=2):
        self.heads = heads
        block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
        self.shapes = {
            "embed": [(vocab, width), (context, width)],
            **{f"block{i}": block for i in range(depth)},
            "head": [(vocab, width)],
        }
        self.sizes = {name: list(map(math.prod, shapes)) for name, shapes in self.shapes.items()}

    def initial(self):
        """Each layer's name and parameters, one layer at a time."""
        seeded = torch.Generator().manual_seed(0)
        for name, sizes in self.sizes.items():
            yield name, 0.05 * torch.randn(sum(sizes), generator=seeded)

    def layer(self, name, flat, x, batch):
        """The next activations; or, from the last layer, the loss summed over tokens."""
        parts = flat[: sum(self.sizes[name])].split(self.sizes[name])
        w = [part.view(shape) for part, shape in zip(parts, self.shapes[name], strict=True)]
        if name == "embed":
            return F.embedding(batch.inputs, w[0]) + F.embedding(batch.positions, w[1])
        if name == "head":
            return F.cross_entropy(norm(x) @ w[0].T, batch.targets, reduction="sum")
        documents = (norm(x) @ w[0].T).split(batch.lengths)
        x = x + torch.cat([self.attend(qkv) for qkv in documents]) @ w[1].T
        return x + F.gelu(norm(x) @ w[2].T) @ w[3].T

    def attend(self, qkv):
        q, k, v = qkv.unflatten(1, (3, 1, self.heads, -1)).permute(1, 2, 3, 0, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)[0].transpose(0, 1).flatten(1)

    def backpropagate(self, batch, parameters, scale):
        """Accumulate one microbatch's gradients, and return its loss, both times `scale`.

        A layer's whole parameters are held only while it runs or is next. So the backward pass
        gathers them again, and recomputes the layer from its saved input.
        """
        names, inputs = list(self.shapes), [torch.zeros(())]
        for name, following in itertools.pairwise(names):
            flat = parameters.gather(name)
            parameters.prefetch(following)
            inputs.append(self.layer(name, flat, inputs[-1], batch))
        gradient, loss = torch.tensor(scale), None
        for name, following in itertools.pairwise([*reversed(names), None]):
            flat = parameters.gather(name).detach().requires_grad_()
            if following:
                parameters.prefetch(following)
            x = inputs.pop().requires_grad_()
            y = self.layer(name, flat, x, batch)
            loss = y.item() * scale if loss is None else loss
            y.backward(gradient)
            parameters.scatter_accumulate(name, flat.grad)
            gradient = x.grad
        return loss


def norm(x):
    return F.rms_norm(x, x.shape[-1:])
