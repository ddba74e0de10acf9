"""Masks over a vector environment's members, as arrays or as tensors that stay on their device."""

import functools
import operator
import sys
from typing import Any, TypeAlias

import numpy as np

from replaybank._casting import as_flags, is_tensor
from replaybank._errors import InputError
from replaybank._nested import Nested, leaves, map_named, named_leaves

Mask: TypeAlias = Any


def nobody(obs: Nested) -> Mask:
    """An empty mask, in the place where these observations are."""
    leaf = leaves(obs)[0]
    return leaf.new_zeros(len(leaf), dtype=bool) if is_tensor(leaf) else np.zeros(len(leaf), bool)


def as_mask(name: str, flags: Any, like: Mask) -> Mask:
    """A flag for each member, in the place where `like` is."""
    if is_tensor(like):
        mask = sys.modules["torch"].as_tensor(flags, device=like.device).bool()
    else:
        mask = as_flags(name, flags)
    if mask.shape != like.shape:
        raise InputError(f"{name} must have shape {tuple(like.shape)}, not {tuple(mask.shape)}")
    return mask


def picked(index: Any, like: Mask) -> Mask:
    """The members that some numbers, a slice or a mask pick."""
    if is_tensor(like):
        members = sys.modules["torch"].arange(len(like), device=like.device)
        return like.new_zeros(like.shape).index_fill(0, members[index], True)
    mask = np.zeros_like(like)
    mask[index.tolist() if is_tensor(index) else index] = True
    return mask


def has_any(mask: Mask) -> bool | None:
    """Whether any member is in it; None where asking would make the host wait for a device."""
    if is_tensor(mask):
        return bool(mask.numpy().any()) if mask.device.type == "cpu" else None
    return bool(mask.any())


def changed_rows(before: Nested, after: Nested) -> Mask:
    pairs = zip(leaves(before), leaves(after), strict=True)
    changed = [((a != b) & (a == a)).reshape(len(a), -1).any(1) for a, b in pairs]
    return functools.reduce(operator.or_, changed)


def with_rows(obs: Nested, mask: Mask, rows: Nested, whose: str) -> Nested:
    """A copy of the observations that has `rows`' own under the mask."""
    wanted, found = (
        {name: tuple(leaf.shape) for name, leaf in named_leaves(each, "obs")}
        for each in (obs, rows)
    )
    if wanted != found:
        raise InputError(
            f"{whose} must be batched like the observations, {wanted}, but is {found}. If a "
            "wrapper changes only those, record the environment that is inside it"
        )
    others = dict(named_leaves(rows, "obs"))

    def joined(name: str, leaf: Any) -> Any:
        if is_tensor(leaf):
            return others[name].to(leaf).where(mask.view(-1, *[1] * (leaf.ndim - 1)), leaf)
        (leaf := leaf.copy())[mask] = others[name][mask]
        return leaf

    return map_named(joined, obs, "obs")
