"""The text that an engine must tokenize, which can be far more than its model will read."""

from admission.bounds import estimates
from admission.bounds.findings import Checks, Reading
from admission.request import Chat, Prompt, Purpose, Request, Text, Tokens
from admission.v1 import verdict_pb2 as pb

# An id that is to be turned back into text counts for a usual token's length.
BYTES_PER_ID = 4
SAYS = "{field} comes to {observed} bytes of text, but at most {limit} are allowed. Shorten it."


def check_text(request: Request) -> Checks[int]:
    """Returns the size in bytes."""
    size = sum(size_of(estimates.as_text(each)) for each in request.unplaced)
    size *= max(1, len(request.prompts))
    for prompt in request.prompts:
        if not isinstance(prompt, Tokens):
            size += _text_in(prompt)
        elif request.purpose is not Purpose.GENERATE and request.purpose is not Purpose.EMBED:
            size += BYTES_PER_ID * len(prompt.ids)
    if size:
        yield Reading(pb.BOUND_TEXT_BYTES, request.spell("prompts"), size, SAYS)
    return size


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _text_in(prompt: Prompt) -> int:
    if not isinstance(prompt, Chat):
        return size_of(prompt.text) if isinstance(prompt, Text) else 0
    unknown = (estimates.readable(part) for part in estimates.media_of(prompt) if not part.kind)
    size = sum(map(size_of, (*estimates.texts_of(prompt), *unknown)))
    # A template writes these again for every message: its role, and arguments such as eos_token.
    marks = [str(value) for key, value in prompt.variables.items() if key.endswith("_token")]
    size += len(prompt.messages) * sum(map(size_of, marks))
    return size + sum(size_of(message.role) for message in prompt.messages)
