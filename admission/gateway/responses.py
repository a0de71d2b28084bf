"""Deltas merged by choice, and packed into GenerateResponses."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from admission.v1.admission_pb2 import GenerateResponse
from admission.v1.generation_pb2 import ChoiceDelta

# Half of the 1 MiB that a response may have. One more delta is always far less than the rest.
FULL_BYTES = 512 * 1024


def pack(deltas: Iterable[ChoiceDelta]) -> list[GenerateResponse]:
    """Merge each choice's deltas, in as few responses as their size allows."""
    batches: list[list[ChoiceDelta]] = [[]]
    size = 0
    for delta in deltas:
        if size > FULL_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(delta)
        size += delta.ByteSize() + 8
    return [GenerateResponse(choices=by_choice(batch)) for batch in batches]


def by_choice(deltas: Iterable[ChoiceDelta]) -> list[ChoiceDelta]:
    index = attrgetter("index")
    return [merge(list(same)) for _, same in groupby(sorted(deltas, key=index), index)]


def merge(deltas: list[ChoiceDelta]) -> ChoiceDelta:
    merged = ChoiceDelta()
    for delta in deltas:
        merged.MergeFrom(delta)
    merged.text = "".join(delta.text for delta in deltas)
    return merged
