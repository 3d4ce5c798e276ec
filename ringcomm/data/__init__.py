"""Token datasets in Megatron's `.bin`/`.idx` format. `ringcomm preprocess` makes them from text."""

from ringcomm.data.format import DataError, token_dtype
from ringcomm.data.preprocess import tokenize_corpus
from ringcomm.data.reader import IndexedDataset
from ringcomm.data.writer import IndexedDatasetWriter

__all__ = ["DataError", "IndexedDataset", "IndexedDatasetWriter", "token_dtype", "tokenize_corpus"]
