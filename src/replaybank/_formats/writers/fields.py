"""Settles which fields are exported: those that every step of every source has."""

from collections.abc import Mapping

import numpy as np

from replaybank._errors import InputError
from replaybank._formats.writers.steps import field_specs
from replaybank._nested import Fields, Nested, children, dotted, find_path, named_leaves
from replaybank._store.schema import Spec
from replaybank._store.store import Store


def common_fields(stores: Mapping[str, Store], losses: list[str]) -> Fields:
    """Nested Specs, by field. `stores` are keyed by what messages call them."""
    complete = {source: _complete_fields(store, losses) for source, store in stores.items()}
    fields: Fields = _merged("", complete, losses)
    return fields


def _complete_fields(store: Store, losses: list[str]) -> Fields:
    specs, complete = field_specs(store), {}
    for name, own in specs.items():
        if name in store.annotations and not store.annotations[name].covers(store.ids()).all():
            losses.append(f"skipped the annotation {name!r}, which some steps lack; annotate again")
        elif find_path({"next_obs": specs["obs"], **specs}, name) != (name,):
            losses.append(f"skipped {name!r}, whose name also stands for a part of another field")
        else:
            complete[name] = own
    return complete


def _merged(name: str, nodes: dict[str, Nested], losses: list[str], whole: bool = False) -> Nested:
    """`nodes` has each source's Specs for one place. A `whole` one cannot lose a member."""
    (first_source, first), *others = nodes.items()
    for source, node in others:
        if _outline(node, whole) != _outline(first, whole):
            raise InputError(
                f"cannot merge: {name} has {_described(first)} in {first_source}, but "
                f"{_described(node)} in {source}. Choose fields that agree with --fields or "
                "--columns, or convert them apart"
            )
    if isinstance(first, Spec):
        return _widest(name, list(nodes.values()), losses)
    members = {source: dict(children(node) or ()) for source, node in nodes.items()}
    kept = {}
    for key in dict.fromkeys(key for own in members.values() for key in own):
        lacking = next((source for source, own in members.items() if key not in own), None)
        if lacking is None:
            alike = {source: own[key] for source, own in members.items()}
            is_part = not name and key in ("obs", "action")
            kept[key] = _merged(dotted(name, key), alike, losses, whole or is_part)
        else:
            losses.append(f"skipped {dotted(name, key)!r}, which {lacking} does not have")
    return tuple(kept.values()) if isinstance(first, tuple) else kept


def _outline(node: Nested, whole: bool) -> object:
    """What sources must agree in."""
    if isinstance(node, Spec):
        return node.shape
    if isinstance(node, tuple):
        return len(node)
    return set(node) if whole else None


def _described(node: Nested) -> str:
    if isinstance(node, Spec):
        return f"shape {node.shape}"
    if isinstance(node, tuple):
        return f"{len(node)} members"
    return f"the keys {[name for name, _ in named_leaves(node)]}"


def _widest(name: str, specs: list[Spec], losses: list[str]) -> Spec:
    dtypes = list(dict.fromkeys(spec.dtype for spec in specs))
    widest = np.result_type(*dtypes)
    if len(dtypes) > 1:
        found = " and ".join(map(str, dtypes))
        losses.append(f"{name} is {found} in different sources, and was written as {widest}")
    return Spec(specs[0].shape, widest)
