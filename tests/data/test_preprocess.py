import gzip
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import ringcomm
from ringcomm.data import DataError, IndexedDataset, sources, tokenize_corpus
from tests.data.corpora import EOD, contents, lines, read, run, run_apart, save, save_tokenizer

pytestmark = pytest.mark.usefixtures("folder")


def test_documents_sequences_limit_and_end_token():
    save("a.jsonl", lines("w2 w3 w4 w5", "", ["w6 w7", "", "w8"], " ", [], "w9"))
    output = run("--input a.jsonl --output-prefix new/out --append-eod --max-sequence-length 3")
    assert read("new/out_text") == [[[2, 3, 4, EOD]], [], [[6, 7], [8, EOD]], [], [], [[9, EOD]]]
    assert "new/out_text_document.idx: 6 documents, 10 tokens" in output
    assert "% of the corpus" in output
    assert sorted(os.listdir("new")) == ["out_text_document.bin", "out_text_document.idx"]


CLEAN = lines("w2 w3 w4", "é\u2028w4", "w5")
SAVED = {
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "blank lines": b"\n" + CLEAN.replace(b"\n", b"\n \t\n\n"),
    "no final newline": CLEAN[:-1],
    "unescaped": CLEAN.replace(rb"\u00e9\u2028", "é\u2028".encode()),
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(form, name):
    save(name, SAVED[form])
    save(f"empty-{name}", b"")
    run(f"--input empty-{name} {name} empty-{name} --output-prefix out")
    assert read("out_text") == [[[2, 3, 4]], [[0, 4]], [[5]]]


def test_an_empty_corpus_is_an_empty_dataset():
    save("a.jsonl", b"")
    assert "0 documents, 0 tokens" in run("--input a.jsonl --output-dir out")
    assert read("out/a_text") == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "w2', "expected one JSON object a line, but at column 10"),
        (b'["w2"]', "expected one JSON object a line, not list"),
        (b'{"txt": "w2"}', "there is no key 'text', only ['txt']"),
        (b'{"text": null}', "'text' must be a string or a list of strings, but holds null"),
        (b'{"text": "caf\xe9"}', "byte 14 is not UTF-8"),
        (rb'{"text": "\ud800"}', "'utf-8' codec can't encode"),
        pytest.param(b"[" * 100_000, "the JSON is nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named_and_earlier_output_stays(line, message):
    save("a.jsonl", CLEAN)
    run("--input a.jsonl --output-dir out")
    before = contents("out")
    save("a.jsonl", lines("w9"))
    save("b.jsonl.gz", CLEAN + b"\r\n" + line + b"\n" + CLEAN)
    assert f"b.jsonl.gz:5: {message}" in run("--input a.jsonl b.jsonl.gz --output-dir out", 1)
    assert contents("out") == before


def test_a_truncated_archive_is_named():
    Path("a.jsonl.gz").write_bytes(gzip.compress(CLEAN)[:-10])
    assert "a.jsonl.gz cannot be read" in run("--input a.jsonl.gz --output-dir out", 1)
    assert contents("out") == {}


def test_every_key_and_every_input_of_one_stem_gets_its_dataset():
    save("in/x/a.jsonl", lines("w2", title="w3"))
    save("in/y/a.jsonl.gz", lines("w4", title="w5"))
    save("in/info.json", b"{}")
    save("in/.cache/a.jsonl", b"junk")
    run("--input_dir in --output_dir=out --json_keys text title --append_eod")
    names = ["x--a_text", "x--a_title", "y--a_text", "y--a_title"]
    assert [read(f"out/{name}") for name in names] == [[[[n, EOD]]] for n in (2, 3, 4, 5)]
    assert len(contents("out")) == 8


def test_a_prefix_is_not_suffixed_twice():
    save("a.jsonl", CLEAN)
    run("--jsonl_paths a.jsonl --output-prefix out/a_text_document")
    assert sorted(contents("out")) == ["a_text_document.bin", "a_text_document.idx"]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--input a.jsonl --output-prefix out/_text_document", 1, "no name of their own"),
        ("--input a.jsonl --output-prefix out/", 1, "no name of their own"),
        ("--input a.jsonl", 2, "either --output-prefix or --output-dir"),
        ("--output-dir out", 2, "or --hf-dataset"),
        ("--input b.jsonl --output-dir out", 1, "b.jsonl is missing"),
        ("--input a.jsonl a.jsonl --output-dir out", 1, "given twice"),
        ("--input a.jsonl --output-dir a.jsonl/out", 1, "a.jsonl/out"),
        ("--input a.jsonl --output-dir out --eod-token nope", 1, "has no 'nope'"),
        ("--input a.jsonl --output-dir out --tokenizer .", 1, "has no tokenizer.json"),
        ("--input a.jsonl --output-dir out --tokenizer a.jsonl", 1, "is not a tokenizer"),
    ],
)
def test_bad_flags_are_explained(flags, code, message):
    save("a.jsonl", CLEAN)
    assert message in run(flags, code)
    assert contents("out") == {}


def test_a_large_token_widens_the_dtype():
    save_tokenizer(Path("tok"), big=70000)
    save("a.jsonl", lines("big w2"))
    run("--input a.jsonl --output-prefix out --eod-token w7")
    assert read("out_text") == [[[70000, 2, 7]]]
    assert IndexedDataset("out_text_document").dtype == np.int32


def long_corpus():
    """Several real blocks in each of two files, most of it in a field that is not tokenized."""
    rng = random.Random(0)
    documents = [rng.choices(range(2, 100), k=rng.randint(1, 20)) for _ in range(1400)]
    texts = [" ".join(f"w{n}" for n in document) for document in documents]
    save("a.jsonl", lines(*texts[:900], meta="x" * 4000))
    save("b.jsonl.gz", lines(*texts[900:], meta="x" * 5000))
    return [[[*document, EOD]] for document in documents]


def test_output_is_the_same_for_any_workers_and_under_a_launcher():
    expected, flags = long_corpus(), "--input a.jsonl b.jsonl.gz --append-eod --output-prefix"
    run(f"{flags} 0/out")
    assert read("0/out_text") == expected
    for name, launcher in [("3", ""), ("9", "run -n 2 -m ringcomm")]:
        result = run_apart(f"{flags} {name}/out --workers {name}", launcher)
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("1,400 documents") == 1
        assert contents(name) == contents("0")


def test_a_slow_rank_takes_fewer_blocks_and_the_output_is_the_same():
    def body(group):
        from ringcomm.data import encoder

        sources.BLOCK_BYTES, encode, blocks = 20, encoder.Encoder.encode, []

        def counted(self, source, block):
            blocks.append(block.number)
            if group.rank == 1:
                time.sleep(0.05)
            return encode(self, source, block)

        encoder.Encoder.encode = counted
        ringcomm.data.tokenize_corpus(group, ["a.jsonl"], "out", "tok")
        return blocks

    save("a.jsonl", lines(*(f"w{2 + n % 90}" for n in range(400)), meta="x" * 20))
    quick, slow, also_quick = ringcomm.spawn(body, 3)
    assert sorted(quick + slow + also_quick) == list(range(400))
    assert len(slow) < 400 / 3
    assert read("out_text") == [[[2 + n % 90]] for n in range(400)]


def test_subgroups_run_side_by_side_and_again_after_a_failure():
    def body(world):

        sources.BLOCK_BYTES, half = 20, world.rank % 2
        group, keys = world.split(half), ["text", "title"]
        with pytest.raises(DataError, match=r"bad\.jsonl:24: "):
            tokenize_corpus(group, ["bad.jsonl"], f"out/{half}", "tok")
        for count in (1, 2):
            inputs = [f"{half}.jsonl", "last.jsonl.gz"][:count]
            tokenize_corpus(group, inputs, f"out/{half}-{count}", "tok", json_keys=keys)

    numbers = [range(2, 50), range(50, 99)]  # two whole rounds, and one block more
    for half in (0, 1):
        save(f"{half}.jsonl", lines(*(f"w{n}" for n in numbers[half]), title="w3 w4"))
    save("last.jsonl.gz", lines(*["w99"] * 30, title="w3 w4"))
    save("bad.jsonl", lines(*["w2"] * 23, meta="x" * 20) + (b"x" * 30 + b"\n") * 9)
    ringcomm.spawn(body, 4)
    assert len(contents("out")) == 16
    for half in (0, 1):
        for count, tokens in [(1, numbers[half]), (2, [*numbers[half], *[99] * 30])]:
            assert read(f"out/{half}-{count}_text") == [[[n]] for n in tokens]
            assert read(f"out/{half}-{count}_title") == [[[3, 4]]] * len(tokens)


def test_ranks_that_see_different_inputs_are_refused():
    def body(group):
        with pytest.raises(DataError, match=r"rank 1 sees other inputs .*\(1 .* 15, .* 2 .* 30"):
            tokenize_corpus(group, [f"host{group.rank}"], "out/a", "tok")

    for name in ("host0/a.jsonl", "host0/b.jsonl", "host1/b.jsonl"):
        save(name, lines("w2"))
    ringcomm.spawn(body, 2)
    assert contents("out") == {}


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.usefixtures("patient")
def test_a_killed_worker_is_named_and_leaves_no_files(victim):
    def body(group):
        from ringcomm.data import encoder

        sources.BLOCK_BYTES = 20
        if group.rank == victim:
            encoder.Encoder.encode = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        tokenize_corpus(group, ["a.jsonl"], "out/a", "tok")

    save("a.jsonl", lines(*["w2"] * 2000, meta="x" * 20))
    with pytest.raises(ringcomm.DistributedError, match=f"[Rr]ank {victim}"):
        ringcomm.spawn(body, 2)
    assert os.listdir("out") == []


def test_a_bad_line_in_any_worker_fails_the_run_with_the_first_one():
    long_corpus()
    rows = Path("a.jsonl").read_bytes().splitlines(keepends=True)
    rows[400] = rows[600] = b"oops\n"
    save("a.jsonl", b"".join(rows))
    result = run_apart("--input a.jsonl --output-dir out --workers 3")
    assert result.returncode == 1
    assert "a.jsonl:401: expected one JSON object" in result.stderr
    assert "Traceback" not in result.stderr
    assert contents("out") == {}


def test_a_hugging_face_dataset_in_a_local_folder():
    save("org/set/train.jsonl", lines(*(f"w{2 + n % 90}" for n in range(1200)), other=1))
    save("org/set/test.jsonl", lines("w5 w6", other=2))
    flags = "--hf_dataset org/set --hf_split train test --hf_max_samples_per_split 1100"
    result = run_apart(f"{flags} --output_dir out --workers 2")
    assert result.returncode == 0, result.stderr
    assert read("out/set_default_train_text") == [[[2 + n % 90]] for n in range(1100)]
    assert read("out/set_default_test_text") == [[[5, 6]]]
