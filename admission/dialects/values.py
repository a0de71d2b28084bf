"""JSON values as the types that the bounds expect, in the spellings that clients use."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from admission.request import Entries, Lazy, Malformed

T = TypeVar("T")
# Takes a field's name, for the error, and its value.
Reader = Callable[[str, Any], T]

DECIMAL = re.compile(r"-?[0-9]{1,20}")
# vLLM reads a body with pydantic, which takes "8" for 8 and "yes" for true.
QUOTED: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in (int, float, bool)}


def _unquoted(value: Any, kind: type) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return QUOTED[kind].validate_python(value)
    except ValidationError:
        return value


def integer(field: str, value: Any) -> int:
    value = _unquoted(value, int)
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise Malformed(field, "must be a whole number")


def number(field: str, value: Any) -> float:
    value = _unquoted(value, float)
    # An integer stays one: it may be too large for a float, and the bounds can compare it.
    if type(value) is int or type(value) is float:
        return value
    raise Malformed(field, "must be a number")


def boolean(field: str, value: Any) -> bool:
    value = _unquoted(value, bool)
    if value in (True, False):
        return bool(value)
    raise Malformed(field, "must be true or false")


def flag_or_integer(field: str, value: Any) -> bool | int:
    value = _unquoted(_unquoted(value, int), bool)
    return value if isinstance(value, bool) else integer(field, value)


def present(field: str, value: T) -> T:
    if value is None or value == []:
        raise Malformed(field, "is missing or empty")
    return value


def mapping(field: str, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    raise Malformed(field, "must be an object")


def sequence(field: str, value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    raise Malformed(field, "must be a list")


def string(field: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    raise Malformed(field, "must be a string")


def list_of(read: Reader[T], ready: type | None = None) -> Reader[Entries[T]]:
    """A reader of lists. One whose items are all of the type `ready` is used as it is."""

    def read_list(field: str, value: Any) -> Entries[T]:
        def read_items() -> Iterator[T]:
            if set(map(type, value)) == {ready}:
                return iter(sequence(field, value))
            return (read(f"{field}[{position}]", item) for position, item in enumerate(value))

        return Lazy(sequence(field, value), read_items)

    return read_list


token_ids = list_of(integer, int)


def strings(field: str, value: Any) -> Entries[str]:
    return [value] if isinstance(value, str) else list_of(string, str)(field, value)


def biases(field: str, value: Any) -> Entries[tuple[int, float]]:
    if not isinstance(value, dict):
        raise Malformed(field, "must be an object from token ids to numbers")

    def read() -> Iterator[tuple[int, float]]:
        for key, bias in value.items():
            if not DECIMAL.fullmatch(key):
                raise Malformed(field, "has a key that is not a token id")
            yield int(key), number(f"{field}[{key}]", bias)

    return Lazy(value, read)
