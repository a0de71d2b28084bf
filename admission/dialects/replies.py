"""The sampler's output in the shapes of OpenAI's completions and chat."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from admission.v1 import generation_pb2 as pb

Json = dict[str, Any]

FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    # Clients know no word for this, and a longer max_tokens would not help.
    pb.FINISH_REASON_NO_ALLOWED_TOKEN: "stop",
}


class Reply(ABC):
    """One request's reply, as a whole or as the chunks of a stream."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str) -> None:
        id_ = f"{self.id_prefix}-{secrets.token_hex(16)}"
        self._head = {"id": id_, "created": int(time.time()), "model": model}

    def whole(self, choices: list[pb.ChoiceDelta], usage: pb.Usage) -> Json:
        listed = [self._choice(each, streamed=False) for each in choices]
        return self._head | {"object": self.whole_object, "choices": listed, "usage": _usage(usage)}

    def chunk(self, delta: pb.ChoiceDelta) -> Json:
        listed = [self._choice(delta, streamed=True)]
        return self._head | {"object": self.chunk_object, "choices": listed}

    def usage_chunk(self, usage: pb.Usage) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": _usage(usage)}

    def _choice(self, delta: pb.ChoiceDelta, streamed: bool) -> Json:
        return {
            "index": delta.index,
            **self._text(delta, streamed),
            "logprobs": self._logprobs(delta) if delta.logprobs else None,
            "finish_reason": FINISH_REASONS.get(delta.finish_reason),
        }

    @abstractmethod
    def _text(self, delta: pb.ChoiceDelta, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: pb.ChoiceDelta) -> Json: ...


class Completion(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _text(self, delta: pb.ChoiceDelta, streamed: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: pb.ChoiceDelta) -> Json:
        return {
            "tokens": [token.chosen.text for token in delta.logprobs],
            "token_logprobs": [token.chosen.logprob for token in delta.logprobs],
            "top_logprobs": [
                {each.text: each.logprob for each in (*token.alternatives, token.chosen)}
                for token in delta.logprobs
            ],
            "text_offset": [token.text_offset for token in delta.logprobs],
        }


class ChatCompletion(Reply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._begun: set[int] = set()

    def _text(self, delta: pb.ChoiceDelta, streamed: bool) -> Json:
        # Clients join a stream's strings, the role among them.
        role = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        return {"delta" if streamed else "message": role | {"content": delta.text}}

    def _logprobs(self, delta: pb.ChoiceDelta) -> Json:
        def entry(token: pb.TokenLogprob) -> Json:
            data = token.broken_text or token.text.encode()
            return {"token": token.text, "logprob": token.logprob, "bytes": list(data)}

        content = [
            entry(token.chosen) | {"top_logprobs": [*map(entry, token.alternatives)]}
            for token in delta.logprobs
        ]
        return {"content": content}


def _usage(usage: pb.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
