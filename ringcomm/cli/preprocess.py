"""`ringcomm preprocess`: from a text corpus to Megatron's `.bin`/`.idx` pairs."""

import math
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import ringcomm
from ringcomm import sync
from ringcomm.data import sources, tokenizer
from ringcomm.data.encoder import EncoderSettings
from ringcomm.data.preprocess import Corpus, Output, Total, bare_prefix, preprocess
from ringcomm.errors import printable
from ringcomm.world import is_launched

_PROGRESS_SECONDS = 2.0
_POSITIVE = click.IntRange(min=1)


class _Command(click.Command):
    """Takes `--json_keys a b`, as argparse does, for `--json-keys a --json-keys b`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        lists = {name for param in self.params if param.multiple for name in param.opts}
        repeated: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("-"):
                name, equals, value = word.partition("=")
                flag = name.replace("_", "-")
                repeated.append(flag + equals + value)
            else:
                repeated += [flag, word] if flag in lists and repeated[-1] != flag else [word]
        return super().parse_args(ctx, repeated)


@click.command("preprocess", cls=_Command)
@click.option(
    "--input",
    "--jsonl-paths",
    "--input-dir",
    "inputs",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="PATH...",
    help="JSON Lines files, plain or .gz, or folders of them.",
)
@click.option("--hf-dataset", help="A Hugging Face dataset: its name or folder.")
@click.option("--hf-name", help="Its subset.")
@click.option(
    "--hf-split", multiple=True, default=["train"], metavar="SPLIT...", help="[default: train]"
)
@click.option("--hf-max-samples-per-split", type=_POSITIVE, help="Take only the first rows.")
@click.option("--output-prefix", help="Write all inputs to PREFIX_KEY_document.bin and .idx.")
@click.option("--output-dir", help="Write a dataset for each input, named after it.")
@click.option(
    "--json-keys",
    multiple=True,
    default=["text"],
    metavar="KEY...",
    help="The fields to tokenize, each into its own dataset.  [default: text]",
)
@click.option(
    "--tokenizer",
    "--tokenizer-model",
    "model",
    required=True,
    help="A Hugging Face name, a folder or a tokenizer.json.",
)
@click.option(
    "--tokenizer-type", type=click.Choice(["HuggingFaceTokenizer"]), hidden=True, expose_value=False
)
@click.option(
    "--append-eod", is_flag=True, help="End each document with the end-of-sequence token."
)
@click.option("--eod-token", help="The token to end documents with instead. Implies --append-eod.")
@click.option("--max-sequence-length", type=_POSITIVE, help="Cut sequences, before that token.")
@click.option(
    "--workers",
    type=click.IntRange(0, 1024),
    default=min(8, os.cpu_count() or 1),
    help="Processes; 0 means this one. Under a launcher its ranks are used instead."
    "  [default: one a core, up to 8]",
)
def command(workers: int, model: str, json_keys: Sequence[str], **flags: Any) -> None:
    """Tokenize a corpus into Megatron's .bin/.idx format.

    Flags may be spelled with underscores too.
    """
    keys = tuple(dict.fromkeys(json_keys))
    outputs = _outputs(keys, flags)
    shaping = flags["append_eod"], flags["eod_token"], flags["max_sequence_length"]
    settings = EncoderSettings(tokenizer.locate(model), keys, *shaping)
    for total in _run(Corpus(outputs, settings), workers):
        counts = f"{total.documents:,} documents, {total.tokens:,} tokens"
        click.echo(printable(f"{total.prefix}.bin, {total.prefix}.idx: {counts}"))


def _outputs(keys: Sequence[str], flags: dict[str, Any]) -> list[Output]:
    prefix, folder, dataset = flags["output_prefix"], flags["output_dir"], flags["hf_dataset"]
    if bool(flags["inputs"]) == bool(dataset):
        raise click.UsageError("give either --input (--jsonl-paths, --input-dir) or --hf-dataset")
    if (prefix is None) == (folder is None):
        raise click.UsageError("give either --output-prefix or --output-dir")
    if prefix is not None:
        prefix = bare_prefix(prefix, keys)
    found: list[sources.Source]
    if dataset:
        subset, limit = flags["hf_name"], flags["hf_max_samples_per_split"]
        splits = dict.fromkeys(flags["hf_split"])
        found = [sources.load_rows(dataset, subset, split, keys, limit) for split in splits]
        title = Path(dataset).resolve().name if Path(dataset).exists() else dataset
        names = [f"{title}_{subset or 'default'}_{split}".replace("/", "--") for split in splits]
    else:
        files = sources.find_files(flags["inputs"])
        found = [sources.JsonLines(path) for path in files]
        names = [] if prefix else sources.output_names(files)
    if prefix:
        return [Output(prefix, found)]
    return [Output(os.path.join(folder, n), [one]) for n, one in zip(names, found, strict=True)]


def _run(corpus: Corpus, workers: int) -> list[Total]:
    """The totals, in the one process that is to print them."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so as to clean up
    try:
        if workers == 0 or is_launched():
            with sync.connect() as group:
                return _work(group, corpus)
        try:
            totals: list[Total] = ringcomm.spawn(_work, workers, corpus)[0]
        finally:
            corpus.discard(corpus.run_id)  # workers that were killed could not
        return totals
    finally:
        signal.signal(signal.SIGTERM, previous)


def _work(group: sync.ProcessGroup, corpus: Corpus) -> list[Total]:
    whole, done, shown = corpus.size, 0, -math.inf

    def show(size: int, totals: Sequence[Total]) -> None:
        nonlocal done, shown
        done += size
        if group.rank == 0 and time.monotonic() - shown >= _PROGRESS_SECONDS:
            shown, tokens = time.monotonic(), sum(total.tokens for total in totals)
            click.echo(f"{done / whole:4.0%} of the corpus, {tokens:,} tokens", err=True)

    totals = preprocess(group, corpus, show)
    return totals if group.rank == 0 else []
