"""Finding a corpus's files, and naming the datasets that are made from them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ringcomm.data.format import DataError
from ringcomm.data.sources import IS_AN_ARRAY, JsonLines, Parquet, is_array

_COMPRESSED = (".gz", ".zst", ".zstd", ".xz", ".bz2")
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_FORMATS = "JSON Lines (.jsonl, .ndjson or .json, plain or compressed) or .parquet"


def find_files(
    paths: Sequence[Path], keys: Sequence[str]
) -> tuple[list[JsonLines | Parquet], list[str]]:
    """The files themselves, and each folder's shards, sorted; and a line for each one skipped."""
    files: list[Path] = []
    skipped: list[str] = []
    for path in paths:
        if path.is_dir():
            files += _shards_below(path, keys, skipped)
        elif path.is_file():
            files.append(path)
        else:
            raise DataError(f"{path} {'is not a regular file' if path.exists() else 'is missing'}")
    return [
        Parquet(path, keys) if _is_parquet(path) else JsonLines(path) for path in files
    ], skipped


def _shards_below(folder: Path, keys: Sequence[str], skipped: list[str]) -> list[Path]:
    found = list(_walk(folder, {}, skipped))
    if not found:
        raise DataError(f"{folder} holds no files of {_FORMATS}")
    others = {path for path in found if _is_metadata(path, keys)}
    if len(others) == len(found):  # reading them will say what is wrong
        return found
    skipped += (f"{path}: {_why_no_shard(path, keys[0])}" for path in sorted(others))
    return [path for path in found if path not in others]


def _walk(folder: Path, visited: dict[Path, Path], skipped: list[str]) -> Iterator[Path]:
    """Follows links, but enters no folder twice."""
    if (first := visited.setdefault(folder.resolve(), folder)) != folder:
        skipped.append(f"{folder}: it is the same folder as {first}")
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            skipped.append(f"{path}: it is hidden")
        elif path.is_dir():
            yield from _walk(path, visited, skipped)
        elif not path.exists():
            raise DataError(f"{path} is a link to {path.readlink()}, which is missing")
        elif _is_parquet(path) or _uncompressed(path.name).lower().endswith(_JSON_LINES):
            yield path
        else:
            skipped.append(f"{path}: it is not named as {_FORMATS}")


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _is_metadata(path: Path, keys: Sequence[str]) -> bool:
    """Both shards and descriptions such as `dataset_info.json` are called `.json`."""
    if path.suffix.lower() != ".json":
        return False
    source = JsonLines(path)
    with path.open("rb") as file:
        try:
            first = next((each for each in map(source.parse, file) if each is not None), None)
        except ValueError:
            return True
    return first is not None and keys[0] not in first


def _why_no_shard(path: Path, key: str) -> str:
    with path.open("rb") as file:
        return (
            f"it {IS_AN_ARRAY}" if is_array(file) else f"its first line is no object with {key!r}"
        )


def _uncompressed(name: str) -> str:
    return Path(name).stem if name.lower().endswith(_COMPRESSED) else name


def output_names(files: Sequence[Path]) -> list[str]:
    """A name for each file: its stem; or, where two share one, as much of the path as differs."""
    whole = [Path(os.path.abspath(path)) for path in files]
    common = os.path.commonpath([path.parent for path in whole])
    paths = ["--".join(path.relative_to(common).parts) for path in whole]
    for names in ([_stem(path.name) for path in whole], list(map(_stem, paths)), paths):
        if len({name.casefold() for name in names}) == len(names):
            return names
    raise DataError(f"{max(paths, key=paths.count)} is given twice, so its outputs would collide")


def _stem(name: str) -> str:
    return Path(_uncompressed(name)).stem
