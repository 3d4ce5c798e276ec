"""Tensor-parallel decoding of a small transformer through `torch.distributed`, beside Gloo.

The layers are split as in Megatron: attention by heads, and the MLP by hidden units. So each token
takes two all-reduces for each layer. Decoding is greedy, with a key-value cache, and each backend's
logits are checked against those of the whole model in one process.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import click
import torch
import torch.distributed as dist
from torch.nn import functional

from bench import report
from bench.torch_backend import Groups, run_ranks, time_steps

VOCABULARY, HEAD_WIDTH, TOKENS = 1024, 32, 32
TARGET = report.Target(2)


class Layer(NamedTuple):
    attention_in: torch.Tensor
    attention_out: torch.Tensor
    mlp_in: torch.Tensor
    mlp_out: torch.Tensor


class Transformer:
    """One of `parts` shards of a model with random weights, which are the same on every rank."""

    def __init__(self, width: int, depth: int, part: int = 0, parts: int = 1) -> None:
        seeded = torch.Generator().manual_seed(0)

        def weights(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=seeded) / shape[-1] ** 0.5

        def shard(dim: int, *shape: int) -> torch.Tensor:
            return weights(*shape).chunk(parts, dim)[part].contiguous()

        self.embedding, self.positions = weights(VOCABULARY, width), weights(TOKENS, width)
        self.head = weights(VOCABULARY, width)
        self.layers = [
            Layer(
                shard(1, 3, width, width).flatten(0, 1),
                shard(1, width, width),
                shard(0, 4 * width, width),
                shard(1, width, 4 * width),
            )
            for _ in range(depth)
        ]
        self.heads = width // HEAD_WIDTH // parts
        self.cache = torch.zeros(depth, 2, 1, self.heads, TOKENS, HEAD_WIDTH)

    @torch.inference_mode()
    def decode(self, all_reduce: Callable[[torch.Tensor], object]) -> torch.Tensor:
        """The logits of `TOKENS` tokens, each of which is fed back in."""
        token, logits = 0, []
        for position in range(TOKENS):
            x = self.embedding[token] + self.positions[position]
            for layer, cache in zip(self.layers, self.cache, strict=True):
                all_reduce(update := self._attend(layer, cache, position, _norm(x)))
                x += update
                all_reduce(update := layer.mlp_out @ functional.gelu(layer.mlp_in @ _norm(x)))
                x += update
            logits.append(self.head @ _norm(x))
            token = int(logits[-1].argmax())
        return torch.stack(logits)

    def _attend(
        self, layer: Layer, cache: torch.Tensor, position: int, x: torch.Tensor
    ) -> torch.Tensor:
        projected = (layer.attention_in @ x).view(3, 1, self.heads, 1, HEAD_WIDTH)
        cache[..., position : position + 1, :] = projected[1:]
        keys, values = cache[..., : position + 1, :]
        mixed = functional.scaled_dot_product_attention(projected[0], keys, values)
        return layer.attention_out @ mixed.flatten()


def _norm(x: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, x.shape)


def measure(groups: Groups, width: int, depth: int, rounds: int, keep: bool) -> None:
    expected = Transformer(width, depth).decode(lambda whole: None)
    model = Transformer(width, depth, dist.get_rank(), dist.get_world_size())
    steps = {
        name: partial(model.decode, partial(dist.all_reduce, group=group))
        for name, group in groups.items()
    }
    for step in steps.values():
        torch.testing.assert_close(step(), expected, atol=1e-3, rtol=1e-3)
    speeds = {name: TOKENS / seconds for name, seconds in time_steps(steps, rounds, 0).items()}
    if dist.get_rank() == 0:
        gain = speeds["ringcomm"] / speeds["gloo"]
        row = {"ranks": dist.get_world_size(), "width": width, "depth": depth}
        report.table(
            f"Decoding at {row['ranks']} ranks, {depth} layers of width {width}: tokens a second",
            ["ringcomm", "Gloo", "times faster (target)"],
            [[*map(report.number, speeds.values()), TARGET.beside(gain)]],
        )
        if keep:
            report.save("decode", [row | {"tokens_a_second": speeds}], list(row))


@click.command(help=__doc__)
@click.option("--ranks", type=click.IntRange(2), default=2, show_default=True)
@click.option("--width", type=click.IntRange(1), default=256, show_default=True)
@click.option("--depth", type=click.IntRange(1), default=4, show_default=True)
@report.rounds(7)
@report.keep
def main(ranks: int, **flags: Any) -> None:
    if flags["width"] % (HEAD_WIDTH * ranks):
        raise click.UsageError(f"--width must be a multiple of {HEAD_WIDTH * ranks}")
    run_ranks(partial(measure, **flags), ranks)


if __name__ == "__main__":
    main()
