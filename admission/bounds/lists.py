"""The list parameters: counted first, then deduplicated in order, then read entry by entry."""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from admission.bounds.findings import Findings, is_finite
from admission.bounds.request import Entries, Request
from admission.bounds.table import Bound
from admission.bounds.vocabulary import check_ids
from admission.model import Model
from admission.v1 import verdict_pb2 as pb

T = TypeVar("T", bound=Hashable)

# A list this many times over its limit is refused unread, even if it is all duplicates.
UNREAD_FACTOR = 16


@dataclass(slots=True)
class Lists:
    """Each list without its duplicates. One that was refused for its length is empty."""

    stop: Collection[str] = ()
    stop_token_ids: Collection[int] = ()
    bad_words: Collection[str] = ()
    bad_token_sequences: Collection[tuple[int, ...]] = ()
    allowed_token_ids: Collection[int] = ()
    logit_bias: Collection[tuple[int, float]] = ()


def check_lists(request: Request, model: Model | None, findings: Findings) -> Lists:
    params, spell, lists = request.params, request.spell, Lists()
    if params.stop:
        lists.stop = _check_stop_strings(request, findings)
    if params.stop_token_ids:
        lists.stop_token_ids = _distinct(
            request, "stop_token_ids", pb.BOUND_STOP_TOKEN_IDS, params.stop_token_ids, findings
        )
        check_ids(spell("stop_token_ids"), lists.stop_token_ids, model, findings)
    if params.bad_words or params.bad_token_sequences:
        lists.bad_words, lists.bad_token_sequences = _check_bans(request, model, findings)
    if params.allowed_token_ids is not None:
        field, bound = spell("allowed_token_ids"), pb.BOUND_ALLOWED_TOKEN_IDS
        if not params.allowed_token_ids:
            message = f"{field} is empty, which allows no token. Leave it out to allow all."
            findings.refuse(pb.REASON_INVALID_VALUE, bound, field, message)
        lists.allowed_token_ids = _distinct(
            request, "allowed_token_ids", bound, params.allowed_token_ids, findings
        )
        check_ids(field, lists.allowed_token_ids, model, findings)
    if params.logit_bias:
        lists.logit_bias = _check_bias(spell("logit_bias"), params.logit_bias, model, findings)
    return lists


def _check_stop_strings(request: Request, findings: Findings) -> list[str]:
    stops = _distinct(request, "stop", pb.BOUND_STOP_STRINGS, request.params.stop, findings)
    if stops:
        # Entries are named by their place in the list as it was sent.
        for position, stop in enumerate(request.params.stop):
            field = request.spell(f"stop[{position}]")
            if not stop:
                message = f"{field} is empty, and would match everywhere. Remove it."
                findings.refuse(pb.REASON_INVALID_VALUE, pb.BOUND_STOP_STRINGS, field, message)
            findings.count(pb.BOUND_STOP_STRING_BYTES, field, _size(stop), "bytes")
    return stops


def _check_bans(
    request: Request, model: Model | None, findings: Findings
) -> tuple[list[str], list[tuple[int, ...]]]:
    sent_words, sent_sequences = request.params.bad_words, request.params.bad_token_sequences
    field = request.spell("bad_words" if sent_words else "bad_token_sequences")
    if not _worth_reading(
        pb.BOUND_BAD_WORDS, field, len(sent_words) + len(sent_sequences), findings
    ):
        return [], []

    def check_entries(name: str, sizes: list[int], unit: str) -> bool:
        if not sizes:
            return True
        if 0 in sizes:
            entry = request.spell(f"{name}[{sizes.index(0)}]")
            message = f"{entry} is blank, so it bans nothing. Remove it."
            findings.refuse(pb.REASON_INVALID_VALUE, pb.BOUND_BAD_WORDS, entry, message)
        longest = request.spell(f"{name}[{sizes.index(max(sizes))}]")
        return findings.count(pb.BOUND_BAD_WORD_LENGTH, longest, max(sizes), unit)

    words = _drop_duplicates(request, "bad_words", sent_words, len(sent_words), findings)
    sequences: list[tuple[int, ...]] = []
    if check_entries("bad_token_sequences", list(map(len, sent_sequences)), "tokens"):
        read = map(tuple, sent_sequences)
        sequences = _drop_duplicates(
            request, "bad_token_sequences", read, len(sent_sequences), findings
        )
    if not findings.count(pb.BOUND_BAD_WORDS, field, len(words) + len(sequences), "entries"):
        return [], []
    check_entries(
        "bad_words", [0 if word.isspace() else _size(word) for word in sent_words], "bytes"
    )
    for sequence in sequences:
        check_ids(request.spell("bad_token_sequences"), sequence, model, findings)
    return words, sequences


def _check_bias(
    field: str, sent: Entries[tuple[int, float]], model: Model | None, findings: Findings
) -> Collection[tuple[int, float]]:
    if not findings.count(pb.BOUND_LOGIT_BIAS, field, len(sent), "entries"):
        return ()
    biases = dict(sent)
    check_ids(field, biases, model, findings)
    if not all(map(is_finite, biases.values())):
        message = f"{field} holds a value that is not finite. Use -100 to ban a token."
        findings.refuse(pb.REASON_INVALID_VALUE, pb.BOUND_LOGIT_BIAS, field, message)
    return biases.items()


def _distinct(
    request: Request, name: str, bound: Bound, sent: Entries[T], findings: Findings
) -> list[T]:
    field = request.spell(name)
    if not _worth_reading(bound, field, len(sent), findings):
        return []
    entries = _drop_duplicates(request, name, sent, len(sent), findings)
    return entries if findings.count(bound, field, len(entries), "entries") else []


def _worth_reading(bound: Bound, field: str, length: int, findings: Findings) -> bool:
    if length > UNREAD_FACTOR * findings.limit(bound):
        return findings.count(bound, field, length, "entries")
    return True


def _drop_duplicates(
    request: Request, name: str, sent: Iterable[T], length: int, findings: Findings
) -> list[T]:
    entries = list(dict.fromkeys(sent))
    if len(entries) < length:
        field = request.spell(name)
        message = f"{field} had duplicates: {len(entries)} of its {length} entries are kept."
        findings.adjust(pb.ADJUSTMENT_KIND_DEDUPLICATED, field, message)
        findings.changes[name] = entries
    return entries


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())
