"""A regular expression's outline, read in one pass. Only what every flavour rejects is refused."""

import re
from typing import NamedTuple

from admission.bounds.grammar.errors import Unusable

PIECE = re.compile(
    r"""(?P<set>\[\^?\]?(?:[^\]\\]|\\.)*+\]|\[\^?\]|\\[dDsSwW]|\\[pP]\{[^}]{0,40}\}|\.)
    |(?P<open>\()|(?P<close>\))
    |\{(?P<least>[0-9]+)(?:,(?P<most>[0-9]*))?\}
    |(?P<broken>\[.*|\\\Z)
    |\\.|[^][\\.(){]+|.""",
    re.VERBOSE | re.DOTALL,
)
# xgrammar writes a repeat out up to this count, and keeps a counter for a larger one.
UNROLLED = 128
# Keeps nested repeats within a float.
MOST_STATES = 10**9


class Outline(NamedTuple):
    # Places that take many characters, such as `.` or `[a-z]`, with repeats written out.
    # Each is tried against the whole vocabulary.
    states: int
    fault: str | None


def outline(pattern: str) -> Outline:
    # The states of each group that is open, and those of the last thing that could be repeated.
    groups, last, fault = [0], 0, None
    for piece in PIECE.finditer(pattern):
        if piece["open"]:
            groups.append(0)
            added = last = 0
        elif piece["close"] and len(groups) > 1:
            added = last = groups.pop()
        elif piece["least"]:
            least, most = (float(piece[end] or piece["least"]) for end in ("least", "most"))
            fault = fault or ("repeats from more to fewer" if least > most else None)
            added, last = last * (int(min(max(most, 1), UNROLLED)) - 1), 0
        else:
            if piece["close"] or piece["broken"]:
                fault = fault or f"has a stray {piece[0][0]} at character {piece.start()}"
            added = last = 1 if piece["set"] else 0
        groups[-1] = min(groups[-1] + added, MOST_STATES)
    return Outline(sum(groups), fault or ("has a ( that is never closed" if groups[1:] else None))


def check(pattern: str) -> None:
    if fault := outline(pattern).fault:
        raise Unusable(fault)
