"""A tiny tokenizer, corpora for it, and ways to run `ringcomm preprocess`."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from ringcomm.cli import main
from ringcomm.data import IndexedDataset

EOD = 1


def save_tokenizer(folder, **more):
    """The word `wN` is the token N. Its padding and truncation must not take effect."""
    vocab = {"?": 0, "</s>": EOD} | {f"w{n}": n for n in range(2, 100)} | more
    padding = {"strategy": {"Fixed": 2}, "direction": "Right", "pad_id": 0, "pad_type_id": 0}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": padding | {"pad_token": "?"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "?"},
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')


def lines(*texts, **fields):
    return "".join(json.dumps({"text": text, **fields}) + "\n" for text in texts).encode()


def save(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(gzip.compress(data, 1) if name.endswith(".gz") else data)


def run(flags, code=0):
    arguments = f"preprocess --tokenizer tok --workers 0 {flags}".split()
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def run_apart(flags, launcher=""):
    command = f"-m ringcomm {launcher} preprocess --tokenizer tok {flags}".split()
    return subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=100)


def read(prefix):
    dataset = IndexedDataset(f"{prefix}_document")
    return [[s.tolist() for s in dataset.document(d)] for d in range(dataset.document_count)]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*")}
