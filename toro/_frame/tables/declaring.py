"""Each column's semantic type: from `stypes=`, from a schema, or from its dtype."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from toro._core.messages import listing
from toro._frame.failures import bad_column, bad_type, bad_value, no_such_column, suggestion
from toro._frame.schema import Column, Schema
from toro._frame.stypes import as_stype, stype
from toro._frame.tables.arrays import Arrow, gaps, is_list, is_number, is_text, value_type
from toro._frame.tables.lists import lengths_of

# For the types that read text: what the second half of a declaration is, and what it must match.
_DETAILS = {
    stype.numerical: ('a decimal mark, "." or ","', r"[.,]"),
    stype.multicategorical: ("a separator", r"(?s).+"),
    # strptime reads the name of a zone and then ignores it.
    stype.timestamp: ("a format of strptime's, without %Z", r"(?!.*%Z)(?!.*%([^%]).*%\1).*%.+"),
}


def declared(stypes: Any) -> dict[str, Column]:
    """`stypes=` as columns that have no vocabulary and no statistics yet."""
    if not isinstance(stypes, Mapping):
        raise bad_type(f"from_table: stypes is a dict by column name, not {type(stypes).__name__}.")
    return {str(name): _declaration(str(name), given) for name, given in stypes.items()}


def _declaration(name: str, given: Any) -> Column:
    if not isinstance(given, (tuple, list)) or len(given) != 2:
        return Column(name, as_stype(given))
    kind, detail = as_stype(given[0]), given[1]
    if kind not in _DETAILS:
        raise bad_value(f"from_table: stypes[{name!r}] is {given!r}, but {kind} takes no format.")
    meaning, pattern = _DETAILS[kind]
    if not isinstance(detail, str) or not re.fullmatch(pattern, detail):
        raise bad_value(f"from_table: stypes[{name!r}] is {given!r}, but {kind} takes {meaning}.")
    return Column(name, kind, format=detail)


def from_dtypes(arrays: dict[str, Arrow], given: dict[str, Column], target: str | None) -> list[Column]:
    for argument, name in [("target", target), *(("stypes", name) for name in given)]:
        if name is not None and name not in arrays:
            raise no_such_column(f"from_table: {argument}", name, arrays)
    columns = [
        given.get(name) or Column(name, _inferred(name, a, name == target)) for name, a in arrays.items()
    ]
    for column in columns:
        if column.name == target and column.stype not in (
            stype.numerical,
            stype.categorical,
            stype.embedding,
        ):
            raise bad_column(
                target,
                f"is {column.stype}, and a target is numerical, categorical or an embedding. Convert it.",
            )
    return columns


def _inferred(name: str, array: Arrow, is_target: bool) -> stype:
    kind = value_type(array)
    if pa.types.is_dictionary(array.type) or is_text(kind) or pa.types.is_boolean(kind):
        return stype.categorical
    if is_number(kind) or pa.types.is_null(kind):
        return stype.categorical if is_target and pa.types.is_integer(kind) else stype.numerical
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return stype.timestamp
    if is_list(kind) and is_number(kind.value_type):
        lengths = lengths_of(array)[~gaps(array)]
        is_even = len(lengths) and 0 < lengths.min() == lengths.max()
        return stype.embedding if is_even else stype.sequence_numerical
    if is_list(kind) and not pa.types.is_nested(kind.value_type):
        return stype.multicategorical
    raise bad_column(
        name,
        f"holds {kind} values, which have no semantic type. Convert them to numbers or text, or drop it.",
    )


def from_schema(names: list[str], given: dict[str, Column], schema: Schema) -> list[Column]:
    """The schema's columns that the table must supply. A declaration may say anew how text is read."""
    if lacking := [name for name in schema if name not in names and name != schema.target]:
        hint = suggestion(lacking[0], [name for name in names if name not in schema])
        raise bad_value(f"from_table: the table lacks the schema's {listing(lacking)}.{hint}")
    columns = dict(schema)
    for name, column in given.items():
        if name not in schema:
            raise no_such_column("from_table: stypes", name, schema)
        if column.stype is not schema[name].stype:
            raise bad_value(
                f"from_table: {name!r} is {column.stype} in stypes, but {schema[name].stype} in schema."
            )
        columns[name] = dataclasses.replace(schema[name], format=column.format or schema[name].format)
    return [column for name, column in columns.items() if name in names]
