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
from ringcomm.cli.ancestry import is_rank
from ringcomm.data import files, sources, tokenizer
from ringcomm.data.encoder import EncoderSettings
from ringcomm.data.preprocess import Corpus, Output, Total, bare_prefix, preprocess
from ringcomm.errors import printable
from ringcomm.support import system

_PROGRESS_SECONDS = 2.0
_POSITIVE = click.IntRange(min=1)


class _ArgparseStyleCommand(click.Command):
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


@click.command("preprocess", cls=_ArgparseStyleCommand)
@click.option(
    "--input",
    "--jsonl-paths",
    "--input-dir",
    "inputs",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="PATH...",
    help="JSON Lines files (plain, .gz, .zst, .xz or .bz2), Parquet files, or folders of them.",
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
    "--no-special-tokens",
    is_flag=True,
    help="Leave out the tokens that the tokenizer adds, such as BOS, as Megatron does by default.",
)
@click.option("--skip-bad-lines", is_flag=True, help="Count bad lines, instead of stopping at one.")
@click.option(
    "--workers",
    type=click.IntRange(0, 1024),
    help="Processes; 0 means this one. Under a launcher its ranks are used instead."
    "  [default: one a core, up to 8]",
)
def command(workers: int | None, model: str, json_keys: Sequence[str], **flags: Any) -> None:
    """Tokenize a corpus into Megatron's .bin/.idx format.

    Flags may be spelled with underscores too.
    """
    keys = tuple(dict.fromkeys(json_keys))
    outputs, skipped = _outputs(keys, flags)
    settings = EncoderSettings(
        tokenizer.locate(model),
        keys,
        append_eod=flags["append_eod"],
        eod_token=flags["eod_token"],
        max_sequence_length=flags["max_sequence_length"],
        add_special_tokens=not flags["no_special_tokens"],
        skip_bad_lines=flags["skip_bad_lines"],
    )
    totals = _run(Corpus(outputs, settings), workers)
    for line in skipped if totals else ():
        click.echo(printable(f"skipped {line}"), err=True)
    for label in dict.fromkeys(label for total in totals for label in total.empty_inputs):
        click.echo(printable(f"warning: {label} has no documents"), err=True)
    for total in totals:
        counts = f"{total.documents:,} documents, {total.tokens:,} tokens"
        counts += f", {total.bad_lines:,} bad lines skipped" if total.bad_lines else ""
        click.echo(printable(f"{total.prefix}.bin, {total.prefix}.idx: {counts}"))
    if first := next(filter(None, (total.first_bad_line for total in totals)), None):
        click.echo(printable(f"the first bad line is {first}"), err=True)


def _outputs(keys: Sequence[str], flags: dict[str, Any]) -> tuple[list[Output], list[str]]:
    """What to make from which sources, and a line for each file that will not be read."""
    prefix, folder, dataset = flags["output_prefix"], flags["output_dir"], flags["hf_dataset"]
    if bool(flags["inputs"]) == bool(dataset):
        raise click.UsageError("give either --input (--jsonl-paths, --input-dir) or --hf-dataset")
    if (prefix is None) == (folder is None):
        raise click.UsageError("give either --output-prefix or --output-dir")
    if prefix is not None:
        prefix = bare_prefix(prefix, keys)
    found: list[sources.Source]
    skipped: list[str] = []
    if dataset:
        subset, limit = flags["hf_name"], flags["hf_max_samples_per_split"]
        splits = dict.fromkeys(flags["hf_split"])
        found = [sources.load_rows(dataset, subset, split, keys, limit) for split in splits]
        title = Path(dataset).resolve().name if Path(dataset).exists() else dataset
        names = [f"{title}_{subset or 'default'}_{split}".replace("/", "--") for split in splits]
    else:
        shards, skipped = files.find_files(flags["inputs"], keys)
        found = list(shards)
        names = [] if prefix else files.output_names([shard.path for shard in shards])
    if prefix:
        return [Output(prefix, found)], skipped
    pairs = zip(names, found, strict=True)
    return [Output(os.path.join(folder, name), [one]) for name, one in pairs], skipped


def _run(corpus: Corpus, workers: int | None) -> list[Total]:
    """The totals, in the one process that is to print them."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so as to clean up
    try:
        if is_rank(wants_own_processes=workers is not None):
            with sync.connect() as group:
                return _work(group, corpus)
        if workers == 0:
            config = ringcomm.BackendConfig()
            with (
                ringcomm.RendezvousServer(token=config.token, insecure=config.insecure) as server,
                sync.connect(server.address, world_size=1) as group,
            ):
                return _work(group, corpus)
        try:
            count = workers or min(8, system.cpu_count())
            totals: list[Total] = ringcomm.spawn(_work, count, corpus)[0]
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
