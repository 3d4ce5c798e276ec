"""How `ringcomm preprocess` scales with workers, and its memory with the size of the corpus.

    python bench/preprocess.py --tokenizer openai-community/gpt2

The corpus is the standard library's source, cut into documents of long-tailed length and repeated.
Times are of the whole command, start-up included. A worker tokenizes on one thread.
"""

import argparse
import contextlib
import hashlib
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from ringcomm.data.tokenizer import locate


def write_corpus(path, megabytes):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text("utf-8", "replace") for file in files)
    rng = np.random.default_rng(0)
    with path.open("wb") as corpus:
        while corpus.tell() < megabytes * 1e6:
            start, length = rng.integers(len(text)), int(rng.lognormal(7.5, 1))
            corpus.write(json.dumps({"text": text[start : start + length]}).encode() + b"\n")
        os.fsync(corpus)  # or it would be written out during the first run


def run(corpus, tokenizer, workers):
    """Seconds, the resident bytes of the largest process at its peak, and the output's digest."""
    flags = ["--input", corpus, "--output-prefix", corpus, "--tokenizer", tokenizer]
    command = [sys.executable, "-m", "ringcomm", "preprocess", *flags, f"--workers={workers}"]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    with process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, *(member.memory_info().rss for member in family))
                process.wait(0.5)
        seconds = time.perf_counter() - start
        if not (outputs := sorted(corpus.parent.glob(f"{corpus.name}_text_document.*"))):
            sys.exit(process.stderr.read())
    digest = hashlib.sha256()
    for path in outputs:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
        path.unlink()
    return seconds, peak, digest.digest()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    tokenizer = locate(args.tokenizer)
    print("| corpus | workers | time | speed-up | largest process |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        corpus, counts = Path(folder, "corpus.jsonl"), (1, args.workers)
        for megabytes in (args.megabytes // 10, args.megabytes):
            write_corpus(corpus, megabytes)
            runs = [[run(corpus, tokenizer, n) for n in counts] for _ in range(args.repeats)]
            if len({digest for repeat in runs for *_, digest in repeat}) != 1:
                sys.exit("the output depends on the number of workers")
            times = [statistics.median(repeat[i][0] for repeat in runs) for i in (0, 1)]
            for i, (workers, seconds) in enumerate(zip(counts, times, strict=True)):
                peak = max(repeat[i][1] for repeat in runs) / 1e6
                cells = f"{seconds:.1f} s | {times[0] / seconds:.2f}x | {peak:.0f} MB"
                print(f"| {megabytes} MB | {workers} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
