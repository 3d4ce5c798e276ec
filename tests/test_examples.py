import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from ringcomm.data import IndexedDataset

EXAMPLES = Path(__file__).parents[1] / "examples"


def losses(ranks, script, *arguments):
    command = [sys.executable, "-m", "ringcomm", "run", "-n", ranks, EXAMPLES / script, *arguments]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=110)
    assert result.returncode == 0, result.stderr
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", result.stdout)]


@pytest.fixture
def torch():
    """On one thread: on a busy machine, several make tiny operations a hundred times slower."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.set_num_threads(threads)


def train_in_one_process(torch, dataset, steps):
    """Plain autograd through the whole model, a document at a time."""
    model = runpy.run_path(str(EXAMPLES / "gpt" / "model.py"))
    gpt = model["GPT"](102, 256)
    weights = {name: flat.requires_grad_() for name, flat in gpt.initial()}
    optimizer, history = torch.optim.SGD(weights.values(), lr=0.2, momentum=0.9), []
    for step in range(steps):
        documents, total = dataset[12 * step : 12 * step + 12], 0
        for document in documents:
            x, batch = None, model["Batch"]([document])
            for name, flat in weights.items():
                x = gpt.layer(name, flat, x, batch)
            total += x
        loss = total / sum(len(document) - 1 for document in documents)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return weights, history


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(3, "--mode collective"), (3, "--mode odc"), (2, "--mode odc --accumulate eager")],
)
def test_sharded_training_reaches_the_weights_of_one_process(torch, tmp_path, ranks, flags):
    printed = losses(ranks, "gpt/train.py", *flags.split(), "--steps", 6, "--folder", tmp_path)
    dataset = IndexedDataset(tmp_path / "corpus_text_document")
    weights, history = train_in_one_process(torch, dataset, 6)
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), weights, rtol=1e-4, atol=1e-5)
    assert printed == pytest.approx(history, abs=2e-4)
    assert history[-1] < history[0] - 0.5


def test_tensor_and_data_parallelism_learn_as_one_rank_does():
    alone = losses(1, "tensor_parallel.py")
    assert losses(4, "tensor_parallel.py") == pytest.approx(alone, abs=2e-8)
    assert alone[-1] < alone[0] / 4
