"""The list parameters: deduplicated in order, then counted, then read entry by entry."""

from collections.abc import Iterable, Iterator
from typing import Any

from admission.bounds.findings import Checks, count, is_finite, violation
from admission.bounds.limits import Limits
from admission.bounds.table import Bound
from admission.bounds.text import size_of
from admission.bounds.vocabulary import check_ids
from admission.model import Model
from admission.request import Change, Entries, Params, Request
from admission.v1 import verdict_pb2 as pb

# A list this many times over its limit is refused unread, even if it is all duplicates.
UNREAD_FACTOR = 16

SETS = {
    "stop": pb.BOUND_STOP_STRINGS,
    "stop_token_ids": pb.BOUND_STOP_TOKEN_IDS,
    "bad_words": pb.BOUND_BAD_WORDS,
    "bad_token_sequences": pb.BOUND_BAD_WORDS,
    "allowed_token_ids": pb.BOUND_ALLOWED_TOKEN_IDS,
}
ID_LISTS = {
    "logprob_token_ids": pb.BOUND_LOGPROB_TOKEN_IDS,
    "stop_token_ids": pb.BOUND_STOP_TOKEN_IDS,
    "allowed_token_ids": pb.BOUND_ALLOWED_TOKEN_IDS,
}


def remove_duplicates(request: Request, limits: Limits) -> Iterator[Change]:
    for name, bound in SETS.items():
        sent = getattr(request.params, name)
        if not sent or len(sent) > UNREAD_FACTOR * limits.of(bound):
            continue
        entries: Iterable[Any] = sent
        if name == "bad_token_sequences":
            if max(map(len, sent)) > limits.of(pb.BOUND_BAD_WORD_LENGTH):
                continue
            entries = map(tuple, sent)
        if len(kept := list(dict.fromkeys(entries))) < len(sent):
            says = f"had duplicates: {len(kept)} of its {len(sent)} entries are kept"
            yield request.change(pb.ADJUSTMENT_KIND_DEDUPLICATED, name, says, kept)


def check_lists(sent: Request, kept: Params, model: Model | None, limits: Limits) -> Checks[None]:
    """What is `kept` is counted, and an entry is named by its place in what was `sent`."""
    spell = sent.spell

    # An engine tries each pattern after every token, as it does each string.
    stops = len(kept.stop) + len(kept.stop_regex)
    name = "stop_regex" if len(kept.stop_regex) > len(kept.stop) else "stop"
    if stops and (yield from _fits(limits, pb.BOUND_STOP_STRINGS, spell(name), stops)):
        yield from _check_stops(sent, "stop")
        yield from _check_stops(sent, "stop_regex")

    for name, bound in ID_LISTS.items():
        ids = getattr(kept, name)
        if ids and (yield from _fits(limits, bound, spell(name), len(ids))):
            yield from check_ids(spell(name), list(ids), model)
    if kept.allowed_token_ids is not None and not kept.allowed_token_ids:
        field = spell("allowed_token_ids")
        message = f"{field} is empty, which allows no token. Leave it out to allow all."
        yield violation(pb.REASON_INVALID_VALUE, pb.BOUND_ALLOWED_TOKEN_IDS, field, message)

    bans = len(kept.bad_words) + len(kept.bad_token_sequences)
    name = "bad_words" if kept.bad_words else "bad_token_sequences"
    if bans and (yield from _fits(limits, pb.BOUND_BAD_WORDS, spell(name), bans)):
        sizes = [0 if word.isspace() else size_of(word) for word in sent.params.bad_words]
        yield from _check_bans(sent, "bad_words", sizes, "bytes")
        sizes = list(map(len, sent.params.bad_token_sequences))
        yield from _check_bans(sent, "bad_token_sequences", sizes, "tokens")
        for ban in kept.bad_token_sequences:
            if len(ban) <= limits.of(pb.BOUND_BAD_WORD_LENGTH):
                yield from check_ids(spell("bad_token_sequences"), list(ban), model)

    biases = len(kept.logit_bias)
    if biases and (yield from _fits(limits, pb.BOUND_LOGIT_BIAS, spell("logit_bias"), biases)):
        yield from _check_bias(spell("logit_bias"), kept.logit_bias, model)


def _fits(limits: Limits, bound: Bound, field: str, length: int) -> Checks[bool]:
    yield count(bound, field, length, "entries")
    return length <= limits.of(bound)


def _check_stops(request: Request, name: str) -> Checks[None]:
    for position, stop in enumerate(getattr(request.params, name)):
        field = request.spell(f"{name}[{position}]")
        if not stop:
            message = f"{field} is empty, and would match everywhere. Remove it."
            yield violation(pb.REASON_INVALID_VALUE, pb.BOUND_STOP_STRINGS, field, message)
        yield count(pb.BOUND_STOP_STRING_BYTES, field, size_of(stop), "bytes")


def _check_bans(request: Request, name: str, sizes: list[int], unit: str) -> Checks[None]:
    if 0 in sizes:
        entry = request.spell(f"{name}[{sizes.index(0)}]")
        message = f"{entry} is blank, so it bans nothing. Remove it."
        yield violation(pb.REASON_INVALID_VALUE, pb.BOUND_BAD_WORDS, entry, message)
    if sizes:
        longest = request.spell(f"{name}[{sizes.index(max(sizes))}]")
        yield count(pb.BOUND_BAD_WORD_LENGTH, longest, max(sizes), unit)


def _check_bias(field: str, sent: Entries[tuple[int, float]], model: Model | None) -> Checks[None]:
    biases = dict(sent)
    yield from check_ids(field, biases, model)
    if not all(map(is_finite, biases.values())):
        message = f"{field} holds a value that is not finite. Use -100 to ban a token."
        yield violation(pb.REASON_INVALID_VALUE, pb.BOUND_LOGIT_BIAS, field, message)
