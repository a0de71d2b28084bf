"""The structure of a JSON text, measured without parsing it."""

from array import array
from itertools import accumulate

from admission.bounds.findings import Checks, Reading
from admission.bounds.limits import Limits
from admission.request import Malformed
from admission.v1 import verdict_pb2 as pb

# Each costs a hundred bytes once parsed, and time with Python's lock held. The largest real
# requests have a tenth of this.
MOST_CONTAINERS = 1_000_000

NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
# What can follow a backslash stays too, so that no backslash comes to stand before a quote.
NOT_STRUCTURE_OR_ESCAPE = NOT_STRUCTURE.translate(None, rb"\/bfnrtu")
DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def check_structure(field: str, text: bytes, limits: Limits) -> Checks[bool]:
    """Whether it is safe to parse."""
    marks = text.translate(None, NOT_STRUCTURE_OR_ESCAPE).replace(b"\\\\", b"").replace(b'\\"', b"")
    # Two quotes side by side can go whether they are one string's or two strings'.
    marks = marks.translate(None, NOT_STRUCTURE).replace(b'""', b"")
    steps = b"".join(marks.split(b'"')[::2]).translate(DEPTH_STEPS)
    countable = 2 * MOST_CONTAINERS
    depth = max(accumulate(array("b", steps[:countable])), default=0)
    says = (field or "The body") + " nests {observed} levels deep, but at most {limit} are allowed."
    yield Reading(pb.BOUND_JSON_DEPTH, field, depth, says)
    if depth > limits.of(pb.BOUND_JSON_DEPTH):
        return False
    if len(steps) > countable:
        raise Malformed(field, f"has more than {MOST_CONTAINERS} objects and lists")
    return True
