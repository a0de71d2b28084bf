"""Durations, sizes and counts as people write them. Each reader raises ValueError with advice."""

import re
from decimal import Decimal
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

NUMBER = r"(\d+(?:\.\d+)?)\s*"
SECONDS = {
    **dict.fromkeys(("ms",), Decimal("0.001")),
    **dict.fromkeys(("s", "sec", "second"), Decimal(1)),
    **dict.fromkeys(("m", "min", "minute"), Decimal(60)),
    **dict.fromkeys(("h", "hr", "hour"), Decimal(3600)),
    **dict.fromkeys(("d", "day"), Decimal(86_400)),
    **dict.fromkeys(("w", "week"), Decimal(604_800)),
}
MULTIPLES = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
MULTIPLES |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


def _plain(value: Any) -> Any:
    """A number if it is one, with or without quotes and commas between thousands."""
    if not isinstance(value, str):
        return value
    grouped = re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text := value.strip())
    try:
        return float(text.replace(",", "") if grouped else text)
    except ValueError:
        return text


def duration(value: Any) -> Any:
    """In seconds."""
    if not isinstance(text := _plain(value), str):
        return text
    if found := re.fullmatch(NUMBER + "M", text):
        raise ValueError(f"{text} is ambiguous, as minutes or months; write {found[1]}min, or days")
    parts = re.findall(NUMBER + r"([a-z]+)\s*", text.lower())
    units = [SECONDS.get(unit) or SECONDS.get(unit.removesuffix("s")) for _, unit in parts]
    if not (re.fullmatch(rf"({NUMBER}[a-z]+\s*)+", text.lower()) and all(units)):
        raise ValueError(f"must be seconds, or a duration such as 90s, 10m or 1h30m, not {text}")
    return float(sum(Decimal(n) * (unit or 0) for (n, _), unit in zip(parts, units, strict=True)))


def count(value: Any) -> Any:
    if not isinstance(text := _plain(value), str):
        return text
    if not (found := re.fullmatch(NUMBER + r"(\w+)", text)) or found[2] not in (*MULTIPLES, "m"):
        raise ValueError(f"must be a number, such as 2000000 or 2M, not {text}")
    if found[2] == "m":
        raise ValueError(f"{text} is ambiguous, as m also means a thousandth; write {found[1]}M")
    return float(Decimal(found[1]) * MULTIPLES[found[2]])


def exact_count(value: Any) -> Any:
    """For a figure that must equal an engine's."""
    if found := re.fullmatch(NUMBER + "([kKM])", str(value).strip()):
        binary = f"{found[1]}{found[2].upper()}i"
        raise ValueError(
            f"{value} is ambiguous, in powers of 1000 or 1024; write {binary} or digits"
        )
    return count(value)


def size(value: Any) -> Any:
    """In bytes."""
    if not isinstance(text := _plain(value), str):
        return text
    if found := re.fullmatch(NUMBER + "([kKmMgG]|[KMG]b)", text):
        start = found[1] + found[2][0].upper()
        raise ValueError(f"{text} is ambiguous; write {start}B or {start}iB")
    try:
        return int(TypeAdapter(ByteSize).validate_python(re.sub("i$", "iB", text)))
    except ValidationError:
        raise ValueError(f"must be bytes, or a size such as 8MiB, not {text}") from None


def reader_for(unit: str) -> Any:
    return {"seconds": duration, "bytes": size}.get(unit, count)
