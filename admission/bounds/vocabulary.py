"""Token ids become tensor indexes, where one out of range kills a whole batch."""

from collections.abc import Collection

from admission.bounds.findings import Checks, show, violation
from admission.model import Model
from admission.model.model import ANY_VOCABULARY
from admission.v1 import verdict_pb2 as pb


def check_ids(field: str, ids: Collection[int], model: Model | None) -> Checks[None]:
    if not ids:
        return
    last = (model.vocabulary if model else ANY_VOCABULARY) - 1
    lowest, highest = min(ids), max(ids)
    if lowest < 0 or highest > last:
        stray = lowest if lowest < 0 else highest
        message = f"{field} holds a token id that is {show(stray)}, but ids run from 0 to {last}."
        yield violation(pb.REASON_INVALID_VALUE, pb.BOUND_VOCABULARY, field, message, last, stray)
