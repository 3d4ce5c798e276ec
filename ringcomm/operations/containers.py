"""Lists, tuples and dicts of arrays and scalars, which some collectives take as one call."""

import copy
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ringcomm.support import limits

CONTAINERS = dict, list, tuple, Mapping
Skeleton = int | tuple[Callable[[Any], Any], Any, list["Skeleton"]]
"""The number of a leaf; or how to make a container, its keys if it has any, and its items."""
_MUTABLE = frozenset({list, set, dict, OrderedDict, defaultdict, Counter})
_are_atoms = frozenset({int, float, bool, str, bytes, type(None)}).issuperset


def flatten(
    x: Any, leaves: list[Any], describe: Callable[[Any], str], depth: int = 0
) -> tuple[str, Skeleton]:
    """Add what `x` holds to `leaves`. Returns a description, and a skeleton for `rebuild`.

    Keys are taken in sorted order, so that all ranks agree. Neither result refers to `x`, which
    its owner may go on to change.
    """
    if depth > limits.NESTING:
        raise ValueError(f"x nests more than {limits.NESTING} deep, or contains itself")
    is_mapping, texts, found = type(x) is dict or isinstance(x, Mapping), [], {}
    for name in sorted(x, key=repr) if is_mapping else range(len(x)):
        if type(item := x[name]) is not float and type(item) is not int and is_container(item):
            text, found[name] = flatten(item, leaves, describe, depth + 1)
        else:
            text, found[name] = describe(item), len(leaves)
            leaves.append(item)
        texts.append(f"{name!r}: {text}" if is_mapping else text)
    if is_mapping:
        return f"{{{', '.join(texts)}}}", (dict, [*x], [found[name] for name in x])
    make = list if isinstance(x, list) else getattr(type(x), "_make", tuple)
    return f"[{', '.join(texts)}]", (make, None, [*found.values()])


def rebuild(skeleton: Any, leaves: Sequence[Any]) -> Any:
    """New containers like those that were flattened, which hold `leaves`."""
    make, names, items = skeleton
    values = [leaves[item] if type(item) is int else rebuild(item, leaves) for item in items]
    return make(values if names is None else zip(names, values, strict=True))


def is_container(x: object) -> bool:
    return isinstance(x, CONTAINERS)


def named_items(x: Any) -> tuple[tuple[Any, ...] | None, list[Any]]:
    """For one that does not nest: its sorted keys, if it is a dict, and its items in that order."""
    if isinstance(x, Mapping):
        names = tuple(sorted(x, key=repr))
        return names, [x[name] for name in names]
    return None, list(x) if isinstance(x, list | tuple) else [x]


def snapshot(x: Any) -> Any:
    """Copies of the containers in `x`, which hold its very leaves."""
    if type(x) is tuple:
        return tuple(map(snapshot, x))
    if type(x) not in _MUTABLE:
        return x
    made: Any = copy.copy(x)
    if not (isinstance(x, set) or _are_atoms(map(type, _items(x)))):
        for name, item in x.items() if isinstance(x, dict) else enumerate(x):
            made[name] = snapshot(item)
    return made


def is_unchanged(x: Any, before: Any) -> bool:
    """Whether `x` still holds what it held when `before` was its `snapshot`."""
    if x is before:
        return True
    if type(x) is not type(before) or not isinstance(x, dict | list | set | tuple):
        return False
    if isinstance(x, set):
        return bool(x == before)
    if len(x) != len(before) or (isinstance(x, dict) and [*x] != [*before]):
        return False
    return all(map(is_unchanged, _items(x), _items(before)))


def _items(x: Any) -> Any:
    return x.values() if isinstance(x, dict) else x
