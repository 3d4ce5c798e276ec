"""Which files `ringcomm preprocess` reads, what it skips, and its tokenizer's settings."""

import bz2
import errno
import gzip
import itertools
import json
import lzma
import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringcomm.sync
from ringcomm.data import DataError, sources, tokenize_corpus
from ringcomm.data.tokenizer import Tokenizer
from tests.data.corpora import contents, lines, read, run, run_apart, save

pytestmark = pytest.mark.usefixtures("folder")


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


COMPRESSORS = {"gz": gzip.compress, "zst": zstd, "xz": lzma.compress, "bz2": bz2.compress}


def words(numbers):
    return [f"w{n}" for n in numbers]


def test_a_folder_gives_every_format_and_names_what_it_skips(monkeypatch, caplog):
    monkeypatch.setattr(sources, "BLOCK_ROWS", 2)
    save("in/a.json", b"\n" + lines("w2"))
    for n, (suffix, compress) in enumerate(COMPRESSORS.items(), 1):
        parts = lines(*words(range(10 * n, 10 * n + 5))), lines(f"w{10 * n + 5}")
        Path(f"in/b{n}.json.{suffix}").write_bytes(b"".join(map(compress, parts)))
    pq.write_table(pa.table({"id": range(7), "text": words(range(50, 57))}), "in/c.parquet", 3)
    save("elsewhere/e.jsonl", lines("w60"))
    Path("in/d").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../in")
    skipped = ["in/.git", "in/d/loop", "in/info.json", "in/pretty.json", "in/x.jsonl.lz4"]
    for name in "in/.git/a.jsonl", "in/x.jsonl.lz4":
        save(name, lines("w99"))
    save("in/info.json", b'{"rows": 3}')
    save("in/pretty.json", b'{\n"text": "about"}')

    output = run("--input in --output-prefix out")
    compressed = [10 * n + k for n in range(1, 5) for k in range(6)]
    assert read("out_text") == [[[n]] for n in (2, *compressed, *range(50, 57), 60)]
    named = [line.split()[1][:-1] for line in output.splitlines() if line.startswith("skipped")]
    assert sorted(named) == skipped
    with ringcomm.sync.connect() as group:
        tokenize_corpus(group, ["in"], "again", "tok")
    assert sorted(message.split()[1][:-1] for message in caplog.messages) == skipped


def test_workers_share_compressed_and_parquet_files():
    texts = words(2 + n % 90 for n in range(1300))
    Path("a.jsonl.zst").write_bytes(zstd(lines(*texts, meta="x" * 3000)))
    pq.write_table(pa.table({"text": texts}), "b.parquet", 700)
    result = run_apart("--input a.jsonl.zst b.parquet --output-dir out --workers 2")
    assert result.returncode == 0, result.stderr
    assert read("out/a_text") == read("out/b_text") == [[[2 + n % 90]] for n in range(1300)]


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("keep", [-4, 12])
def test_a_cut_archive_stops_the_run_even_when_bad_lines_are_skipped(suffix, keep):
    Path(f"a.jsonl.{suffix}").write_bytes(COMPRESSORS[suffix](lines(*words(range(2, 90))))[:keep])
    output = run(f"--input a.jsonl.{suffix} --output-dir out --skip-bad-lines", 1)
    assert f"a.jsonl.{suffix} cannot be read" in output
    assert contents("out") == {}


def test_faults_in_parquet_and_links_are_named():
    pq.write_table(pa.table({"text": ["w2", None]}), "a.parquet")
    assert "a.parquet, row 1: 'text' must be" in run("--input a.parquet --output-dir out", 1)
    assert "no column 'body'" in run("--input a.parquet --output-dir out --json-keys body", 1)
    save("in/b.parquet", b"not Parquet")
    assert "b.parquet cannot be read" in run("--input in --output-dir out", 1)
    Path("in/more").symlink_to("unmounted")
    assert "more is a link to unmounted, which is missing" in run("--input in --output-dir out", 1)


def test_bad_lines_are_skipped_for_every_key_and_counted():
    good = [lines(f"w{n}", title=f"w{n + 1}") for n in (2, 4, 6)]
    save("a.jsonl", good[0] + b"oops\n" + good[1] + lines("w9") + b"\xff\n" + good[2])
    output = run("--input a.jsonl --output-prefix out --json-keys text title --skip-bad-lines")
    assert read("out_text") == [[[2]], [[4]], [[6]]]
    assert read("out_title") == [[[3]], [[5]], [[7]]]
    assert output.count("3 documents, 3 tokens, 3 bad lines skipped") == 2
    assert "the first bad line is a.jsonl:2: " in output
    output = run("--input a.jsonl --output-dir none --json-keys body --skip-bad-lines", 1)
    assert "every line is bad; the first is a.jsonl:1: there is no key 'body'" in output
    assert contents("none") == {}


def test_a_dataset_folder_that_is_named_after_its_format_is_read_alone():
    save("json/train.jsonl", lines("w2"))
    save("holdout/train.jsonl", lines("w3"))
    result = run_apart("--hf-dataset json --output-prefix out --workers 0")
    assert result.returncode == 0, result.stderr
    assert read("out_text") == [[[2]]]


@pytest.mark.parametrize(
    "command",
    [
        "subprocess.run(command + ' --workers 0', shell=True, check=True)",
        "subprocess.run(command.split(), check=True)",
        "os.execvp('sh', ['sh', '-c', command + ' --workers 1; true'])",
    ],
    ids=["through a shell", "directly", "from a shell script"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_command_that_one_rank_starts_does_not_join_the_job(command):
    save("a.jsonl", lines("w2"))
    flags = "--tokenizer tok --input a.jsonl --output-prefix out"
    Path("train.py").write_text(
        "import os, subprocess, sys\n"
        f"command = sys.executable + ' -m ringcomm preprocess {flags}'\n"
        f"if os.environ['RANK'] == '0': {command}"
    )
    launch = [sys.executable, "-m", "ringcomm", "run", "-n", "2", "train.py"]
    subprocess.run(launch, check=True, timeout=60)
    assert read("out_text") == [[[2]]]


def change_tokenizer(**parts):
    path = Path("tok/tokenizer.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | parts))


def test_special_tokens_can_be_left_out():
    change_tokenizer(post_processor={"type": "BertProcessing", "cls": ["w7", 7], "sep": ["w8", 8]})
    save("a.jsonl", lines("w2"))
    run("--input a.jsonl --output-prefix with")
    run("--input a.jsonl --output-prefix without --no-special-tokens")
    assert (read("with_text"), read("without_text")) == ([[[7, 2, 8]]], [[[2]]])


LOWER = {"do_lower_case": True, "tokenizer_class": "BertTokenizer"}


@pytest.mark.parametrize(
    ("name", "settings", "ids"),
    [
        ("tokenizer_config.json", {}, [0, 0, 0]),
        ("tokenizer_config.json", {"add_bos_token": True, "bos_token": "w9"}, [0, 0, 0]),
        ("tokenizer_config.json", {"eos_token": "</s>"}, [0, 4, 1, 0]),
        ("tokenizer_config.json", {"eos_token": "</s>", "split_special_tokens": True}, [0, 0, 0]),
        ("tokenizer_config.json", {"additional_special_tokens": ["<x>"]}, [3, 100, 0, 0]),
        (
            "tokenizer_config.json",
            {"pad_token": "<x>", "added_tokens_decoder": {"100": {"content": "W5"}}},
            [3, 101, 0, 100],
        ),
        ("special_tokens_map.json", {"pad_token": {"content": "<x>"}}, [3, 100, 0, 0]),
        ("added_tokens.json", {"<x>": 101, "W5": 100}, [3, 101, 0, 100]),
        ("tokenizer_config.json", LOWER, [0, 0, 5]),
        ("tokenizer_config.json", LOWER | {"tokenizer_class": "TokenizersBackend"}, [0, 0, 0]),
    ],
)
def test_the_settings_beside_a_tokenizer_apply(name, settings, ids):
    flags = dict.fromkeys(
        ["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"], False
    )
    change_tokenizer(normalizer={"type": "BertNormalizer", **flags})
    Path("tok/tokenizer_config.json").unlink()
    Path("tok", name).write_text(json.dumps(settings))
    assert Tokenizer(Path("tok/tokenizer.json")).encode("w3<x> w4</s> W5").tolist() == ids


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_no_damage_to_a_later_stream_shortens_the_corpus(suffix):
    streams = [COMPRESSORS[suffix](lines(f"w{n}")) for n in (2, 3, 4)]
    whole, source = b"".join(streams), sources.JsonLines(Path(f"a.jsonl.{suffix}"))
    flips = [whole[:n] + bytes([whole[n] ^ 0x10]) + whole[n + 1 :] for n in range(len(whole))]
    cuts = [whole[:-n] for n in range(1, len(streams[2]))]
    refused = 0
    for data in flips[len(streams[0]) :] + cuts:
        source.path.write_bytes(data)
        try:
            records = [r for block in source.blocks(itertools.repeat(True)) for r in block.records]
        except DataError:
            refused += 1
        else:  # zstd has no checksum here, so a flip may change a document, or join two
            assert len(b"".join(records)) >= len(lines("w2").strip()) * 3
    assert refused > len(cuts)


@pytest.mark.parametrize("suffix", ["xz", "bz2"])
def test_padding_and_empty_streams_do_not_end_a_file(suffix):
    parts = lines("w2", "w3"), b"", lines("w4"), lines("w5")
    padded = (
        COMPRESSORS[suffix](p) + bytes(n) for p, n in zip(parts, (4, 0, 1 << 17, 8), strict=True)
    )
    Path(f"a.jsonl.{suffix}").write_bytes(b"".join(padded))
    run(f"--input a.jsonl.{suffix} --output-prefix out")
    assert read("out_text") == [[[n]] for n in range(2, 6)]
    _, second = sources.JsonLines(Path(f"a.jsonl.{suffix}")).blocks(iter([False, True]))
    assert second.records == lines("w4", "w5").splitlines()


def test_an_input_with_no_documents_is_named(caplog):
    for name, data in ("a", b""), ("b", lines("w2")), ("c", b"\n \n"):
        save(f"in/{name}.jsonl.gz", data)
    pq.write_table(pa.table({"text": pa.array([], pa.string())}), "in/d.parquet")
    names = "a.jsonl.gz", "c.jsonl.gz", "d.parquet"
    expected = [f"{Path('in', name)} has no documents" for name in names]
    for flag in "--output-prefix", "--output-dir":
        assert re.findall("warning: (.*)", run(f"--input in {flag} out")) == expected
    with ringcomm.sync.connect() as group:
        tokenize_corpus(group, ["in"], "again", "tok")
    assert caplog.messages == expected


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_refused_as_one_even_when_bad_lines_are_skipped(indent):
    array = json.dumps([{"text": "w2"}] * 1000, indent=indent).encode()
    save("a.json.gz", array)
    output = run("--input a.json.gz --output-prefix out --skip-bad-lines", 1)
    assert "a.json.gz is one JSON array" in output
    save("in/a.json", array)
    save("in/b.jsonl", b'[{"text": "w2"}]\n' + lines("w3"))
    output = run("--input in --output-prefix out --skip-bad-lines")
    assert "a.json: it is one JSON array" in output
    assert read("out_text") == [[[3]]]


@pytest.mark.skipif(sys.platform != "linux", reason="the rule is that of Linux's NFS client")
@pytest.mark.parametrize("has_locks", [True, False])
def test_tokens_are_written_in_a_way_that_nfs_does_not_widen(has_locks, monkeypatch):
    import fcntl

    lockf, os_open, locked, synchronous = fcntl.lockf, os.open, [], []

    def lock(fd, kind, length, start):
        if not has_locks:
            raise OSError(errno.ENOLCK, "No locks available")
        locked.append((start, length, os.fstat(fd).st_size))
        lockf(fd, kind, length, start)

    def open_file(path, flags, *rest):
        synchronous.extend([path] if flags & os.O_DSYNC else [])
        return os_open(path, flags, *rest)

    monkeypatch.setattr(fcntl, "lockf", lock)
    monkeypatch.setattr(os, "open", open_file)
    save("a.jsonl", lines("w2 w3 w4 w5", "w6 w7 w8 w9"))
    run("--input a.jsonl --output-prefix out")
    assert read("out_text") == [[[2, 3, 4, 5]], [[6, 7, 8, 9]]]
    assert (locked, len(synchronous)) == (([(0, 8, 0), (8, 8, 8)], 0) if has_locks else ([], 2))
