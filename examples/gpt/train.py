"""From text to a trained GPT whose parameters are sharded over the ranks.

    ringcomm run -n 2 examples/gpt/train.py --mode odc

Needs ringcomm[torch,data]. The corpus is docstrings of the standard library, a token a character.
"""

import argparse
import json
import string
from pathlib import Path

import numpy as np
import torch
from collectives import Collectives
from model import GPT, Batch

import ringcomm.sync
from ringcomm.data import IndexedDataset, tokenize_corpus
from ringcomm.parallel import plan_batches

VOCAB = ["<unk>", "<eod>", *string.printable]
CONTEXT, MINIBATCH = 256, 12


def write_corpus(folder):
    folder.mkdir(parents=True, exist_ok=True)
    things = (thing for kind in (str, list, dict, set, int) for thing in vars(kind).values())
    texts = dict.fromkeys(thing.__doc__ for thing in things if callable(thing) and thing.__doc__)
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    vocab = {token: number for number, token in enumerate(VOCAB)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "unk_token": "<unk>"}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))


def prepare(group, folder):
    if group.rank == 0:
        write_corpus(folder)
    group.barrier()
    options = {"eod_token": "<eod>", "max_sequence_length": CONTEXT}
    [total] = tokenize_corpus(
        group, [folder / "corpus.jsonl"], folder / "corpus", folder, **options
    )
    return IndexedDataset(total.prefix)


def train(group, dataset, mode, accumulate, steps):
    gpt, n = GPT(len(VOCAB), CONTEXT), group.world_size
    shards = {
        name: torch.nn.functional.pad(flat, (0, -len(flat) % n)).chunk(n)[group.rank].clone()
        for name, flat in gpt.initial()
    }
    odc = mode == "odc"
    parameters = group.window(shards, accumulate) if odc else Collectives(group, shards)
    momentum = {name: torch.zeros_like(shard) for name, shard in shards.items()}
    for step in range(steps):
        documents = [dataset[(step * MINIBATCH + i) % len(dataset)] for i in range(MINIBATCH)]
        lengths = [len(document) - 1 for document in documents]
        plan = plan_batches(lengths, n, CONTEXT, mode="decoupled" if odc else "aligned")
        loss = np.zeros(())
        with parameters.epoch():
            for microbatch in plan[group.rank]:
                batch = Batch([documents[i] for i in microbatch])
                loss += gpt.backpropagate(batch, parameters, scale=1 / sum(lengths))
        for name, shard in shards.items():
            shard -= 0.2 * momentum[name].mul_(0.9).add_(parameters.accumulated[name])
        if group.reduce(loss) is not None:
            print(f"step {step}: loss {loss:.4f}, microbatches by rank {list(map(len, plan))}")
    return {
        name: group.all_gather(s).flatten()[: sum(gpt.sizes[name])] for name, s in shards.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=["collective", "odc"], default="odc")
    parser.add_argument("--accumulate", choices=["deferred", "eager"], default="deferred")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--folder", type=Path, default="gpt-output", help="for tokens and weights")
    args = parser.parse_args()
    with ringcomm.sync.connect() as group:
        weights = train(group, prepare(group, args.folder), args.mode, args.accumulate, args.steps)
        if group.rank == 0:
            torch.save(weights, args.folder / "weights.pt")
