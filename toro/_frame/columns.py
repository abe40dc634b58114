"""Taking columns out of a frame."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from toro._frame.failures import bad_key, bad_value, no_such_column
from toro._frame.ragged import Ragged, columns_of
from toro._frame.schema import Schema
from toro._frame.stypes import stype
from toro._tensor.base import wrap_one

if TYPE_CHECKING:
    from toro._frame.frame import TensorFrame


def names_of(frame: TensorFrame) -> list[str]:
    """The frame's columns in the table's order, with the target if it is there."""
    schema = frame.schema
    return [name for name in schema if name != schema.target or frame.y is not None]


def locate(schema: Schema, name: str) -> tuple[stype, int]:
    """The block that has the column, and its place there."""
    if schema.target is not None and name == schema.target:
        raise bad_key(f"{name!r} is the target, not a feature. It is in .y.")
    if not isinstance(name, str) or name not in schema._places:
        raise no_such_column("TensorFrame", name, schema._places)
    return schema._places[name]


def block_of(frame: TensorFrame, kind: stype, places: list[int]) -> Any:
    """Some columns of a block. A single dense one is a view."""
    feat = frame.feat_dict[kind]
    if isinstance(feat, Ragged):
        return columns_of(feat, places)
    raw = feat.raw
    if kind is stype.embedding:
        schema, names = frame.schema, frame.col_names_dict[kind]
        raw = raw[:, :, : max(schema[names[place]].width or 0 for place in places)]
    return wrap_one(raw.narrow(1, places[0], 1) if len(places) == 1 else raw[:, places])


def select(frame: TensorFrame, names: str | Iterable[str]) -> TensorFrame:
    wanted = [names] if isinstance(names, str) else list(names)
    schema = frame.schema
    places: dict[stype, list[int]] = {kind: [] for kind in frame.stypes}
    for name in wanted:
        if schema.target is None or name != schema.target:
            kind, place = locate(schema, name)
            places[kind].append(place)
    for name, count in Counter(wanted).items():
        if count > 1:
            raise bad_value(f"select: {name!r} is named {count} times.")
    if schema.target is not None and schema.target not in wanted:
        wanted.append(schema.target)
    narrow = Schema((schema[name] for name in wanted), schema.target, schema.dtype)
    feats = {kind: block_of(frame, kind, found) for kind, found in places.items() if found}
    return frame._like(narrow, feats, frame.y, len(frame))
