import pickle

import numpy as np
import pytest

from ringcomm.data import DataError, IndexedDataset, IndexedDatasetWriter, token_dtype

# What megatron-core 0.16.1 writes for DOCUMENTS as uint16.
DOCUMENTS = [[[1, 2, 3]], [], [[4, 5], [6]]]
BIN = bytes.fromhex("010002000300040005000600")
IDX = bytes.fromhex(
    "4d4d49444944580000 0100000000000000 08 0300000000000000 0400000000000000"
    "03000000 02000000 01000000"
    "0000000000000000 0600000000000000 0a00000000000000"
    "0000000000000000 0100000000000000 0100000000000000 0300000000000000"
)


def write(prefix, documents, dtype=np.uint16):
    with IndexedDatasetWriter(prefix, dtype) as writer:
        for document in documents:
            writer.add_document(document)


def read(dataset):
    return [[s.tolist() for s in dataset.document(d)] for d in range(dataset.document_count)]


def save(folder, tokens=BIN, index=IDX):
    (folder / "a.v1.bin").write_bytes(tokens)
    (folder / "a.v1.idx").write_bytes(index)
    return folder / "a.v1"


def test_writes_megatrons_bytes(tmp_path):
    write(tmp_path / "new" / "a.v1", DOCUMENTS)
    written = {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()}
    assert written == {"a.v1.bin": BIN, "a.v1.idx": IDX}


def test_reads_megatrons_bytes(tmp_path):
    dataset = IndexedDataset(save(tmp_path))
    assert (len(dataset), dataset.dtype) == (3, np.uint16)
    assert [s.tolist() for s in dataset] == [[1, 2, 3], [4, 5], [6]]
    assert dataset[-1].tolist() == [6]
    assert [s.tolist() for s in dataset[::2]] == [[1, 2, 3], [6]]
    assert dataset.sequence_lengths.tolist() == [3, 2, 1]
    assert read(dataset) == read(pickle.loads(pickle.dumps(dataset))) == DOCUMENTS
    assert not dataset[0].flags.writeable
    with pytest.raises(IndexError, match="no sequence 3"):
        dataset[3]


@pytest.mark.parametrize(
    ("code", "dtype"), list(enumerate(["u1", "i1", "i2", "i4", "i8", "f8", "f4", "u2"], 1))
)
def test_every_dtype_comes_back(tmp_path, code, dtype):
    rng = np.random.default_rng(code)
    documents = [
        [rng.integers(0, 128, rng.integers(5)).tolist() for _ in range(rng.integers(3))]
        for _ in range(30)
    ]
    write(tmp_path / "a", documents, dtype)
    assert (tmp_path / "a.idx").read_bytes()[17] == code
    assert read(IndexedDataset(tmp_path / "a")) == documents


@pytest.mark.parametrize("documents", [[], [[], []]])
def test_a_dataset_may_have_no_tokens(tmp_path, documents):
    write(tmp_path / "a", documents)
    assert read(IndexedDataset(tmp_path / "a")) == documents


def test_a_file_cut_anywhere_is_refused_by_name(tmp_path):
    for size in range(len(IDX)):
        with pytest.raises(DataError, match=r"a\.v1\.idx is truncated"):
            IndexedDataset(save(tmp_path, index=IDX[:size]))
    for size in range(len(BIN)):
        with pytest.raises(DataError, match=rf"a\.v1\.bin has {size} bytes .* truncated"):
            IndexedDataset(save(tmp_path, tokens=BIN[:size]))


@pytest.mark.parametrize(
    ("position", "byte", "message"),
    [
        (0, 0x50, "not a Megatron index"),
        (9, 2, "version 2"),
        (17, 9, "dtype code 9"),
        (25, 0x7F, "truncated"),
        (34, 4, "damaged at sequence 0"),
        (54, 200, "damaged at sequence 0"),
        (94, 9, "documents do not match"),
    ],
)
def test_a_foreign_or_damaged_index_is_refused(tmp_path, position, byte, message):
    index = bytearray(IDX)
    index[position] = byte
    with pytest.raises(DataError, match=rf"a\.v1\.idx .*{message}"):
        list(IndexedDataset(save(tmp_path, index=index)))


@pytest.mark.parametrize("token", [70000, -1, 1.5])
def test_a_token_that_does_not_fit_is_refused_and_the_old_pair_stays(tmp_path, token):
    prefix = save(tmp_path)
    with pytest.raises(DataError, match=f"token {token} does not fit in uint16"):
        write(prefix, [[[7]], [[8, token]]])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.v1.bin", "a.v1.idx"]
    assert read(IndexedDataset(prefix)) == DOCUMENTS


def test_the_dtype_changes_where_megatrons_does():
    assert (token_dtype(65499), token_dtype(65500)) == (np.uint16, np.int32)
