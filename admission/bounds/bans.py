"""Bad words as the token sequences that vLLM makes of them, once their number and length pass."""

from admission.bounds.findings import Checks, count, violation
from admission.bounds.limits import Limits
from admission.bounds.vocabulary import check_ids
from admission.model import Model
from admission.request import Params, Request
from admission.v1 import verdict_pb2 as pb

Bans = list[tuple[int, ...]]


def tokenize_bans(request: Request, model: Model | None, limits: Limits) -> Checks[Bans]:
    params = request.params
    if not (params.bad_words or params.bad_token_sequences):
        return []
    field = request.spell("bad_words" if params.bad_words else "bad_token_sequences")
    banned = dict.fromkeys(map(tuple, params.bad_token_sequences))
    tokens, things = sum(map(len, banned)), "tokens"
    for word in params.bad_words:
        if not (model and model.tokenizer):
            break
        if tokens > limits.of(pb.BOUND_BAD_WORD_TOKENS):
            things = "or more tokens"
            break
        # The two forms often differ in their number of tokens.
        forms = [tuple(form) for form in model.tokenizer.bare_and_spaced(word.lstrip(" "))]
        if not all(forms):
            message = f"{field} holds a word that the model has no tokens for. Remove it."
            yield violation(pb.REASON_INVALID_VALUE, pb.BOUND_BAD_WORDS, field, message)
            break
        for form in forms:
            if form not in banned:
                banned[form] = None
                tokens += len(form)
                if model.tokenizer.size > model.vocabulary:
                    yield from check_ids(field, form, model)
    yield count(pb.BOUND_BAD_WORD_TOKENS, field, tokens, things)
    return list(banned)


def end_ids(params: Params, model: Model | None) -> list[int]:
    """The tokens that end a choice."""
    ids = list(params.stop_token_ids)
    if model and not params.ignore_eos:
        ids += [id_ for id_ in model.end_token_ids if 0 <= id_ < model.vocabulary]
    return list(dict.fromkeys(ids))


def check_a_token_is_left(request: Request, banned: Bans, model: Model | None) -> Checks[None]:
    params = request.params
    if not params.allowed_token_ids:
        return
    left = set(params.allowed_token_ids).difference(ban[0] for ban in banned if len(ban) == 1)
    if params.min_tokens:
        left.difference_update(end_ids(params, model))
    if not left:
        field = request.spell("allowed_token_ids")
        message = f"Every token in {field} is banned, or would end the output before min_tokens."
        yield violation(pb.REASON_CONFLICT, pb.BOUND_ALLOWED_TOKEN_IDS, field, message)
