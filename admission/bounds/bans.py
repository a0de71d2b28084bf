"""Bad words as token sequences. This runs only once their number and length have passed."""

from admission.bounds.findings import Findings
from admission.bounds.lists import Lists
from admission.bounds.request import Request
from admission.bounds.vocabulary import check_ids
from admission.model import Model
from admission.v1 import verdict_pb2 as pb


def tokenize_bans(
    request: Request, lists: Lists, model: Model | None, findings: Findings
) -> list[tuple[int, ...]]:
    if not (lists.bad_words or lists.bad_token_sequences):
        return []
    field = request.spell("bad_words" if lists.bad_words else "bad_token_sequences")
    banned = dict.fromkeys(lists.bad_token_sequences)
    tokens, limit = sum(map(len, banned)), findings.limit(pb.BOUND_BAD_WORD_TOKENS)
    things = "tokens"
    for word in lists.bad_words:
        if not model:
            break
        if tokens > limit:
            things = "or more tokens"
            break
        # The two forms often differ in their number of tokens. Both must go.
        forms = [tuple(form) for form in model.tokenizer.bare_and_spaced(word.lstrip(" "))]
        if not all(forms):
            message = f"{field} holds a word that the model has no tokens for. Remove it."
            findings.refuse(pb.REASON_INVALID_VALUE, pb.BOUND_BAD_WORDS, field, message)
            break
        for form in forms:
            if form not in banned:
                banned[form] = None
                tokens += len(form)
                if model.tokenizer.size > model.vocabulary:
                    check_ids(field, form, model, findings)
    findings.count(pb.BOUND_BAD_WORD_TOKENS, field, tokens, things)
    return list(banned)


def end_ids(request: Request, lists: Lists, model: Model | None) -> list[int]:
    """The tokens that end a choice."""
    ids = list(lists.stop_token_ids)
    if model and not request.params.ignore_eos:
        ids += [id_ for id_ in model.end_token_ids if 0 <= id_ < model.vocabulary]
    return list(dict.fromkeys(ids))


def check_a_token_is_left(
    request: Request,
    lists: Lists,
    banned: list[tuple[int, ...]],
    model: Model | None,
    findings: Findings,
) -> None:
    if not lists.allowed_token_ids:
        return
    left = set(lists.allowed_token_ids).difference(ban[0] for ban in banned if len(ban) == 1)
    if request.params.min_tokens:
        left.difference_update(end_ids(request, lists, model))
    if not left:
        field = request.spell("allowed_token_ids")
        message = f"Every token in {field} is banned, or would end the output before min_tokens."
        findings.refuse(pb.REASON_CONFLICT, pb.BOUND_ALLOWED_TOKEN_IDS, field, message)
