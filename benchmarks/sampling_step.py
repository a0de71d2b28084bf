"""One sampling step, from logits to tokens on the host, against transformers' processors."""

import functools
import random
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from benchmarks.measure import cost, in_turn, speed_up, timed
from sampler.decoding.rules import Rules
from sampler.decoding.sequence import Sequence
from sampler.decoding.text import Held, TokenBytes
from tests.support.engines import job, pick_tokens
from tests.support.models import SMOL, VOCABULARY, write_byte_tokenizer

ROWS, PROMPT_TOKENS, OUTPUT_TOKENS, ROUNDS = 32, 100, 50, 40
TEMPERATURE, PENALTY, TOP_P = 0.8, 1.1, 0.9


@functools.cache
def token_bytes() -> TokenBytes:
    """SmolLM2's where it is at hand, since a GPU's machine may have no network."""
    with tempfile.TemporaryDirectory() as folder:
        write_byte_tokenizer(folder)
        cached = try_to_load_from_cache(SMOL, "tokenizer.json")
        file = Path(cached) if isinstance(cached, str) else Path(folder, "tokenizer.json")
        return TokenBytes(file, VOCABULARY)


class Step:
    def __init__(self, device: str, banned_sequences: int, top_k: int) -> None:
        choose = random.Random(0)

        def tokens(count: int) -> list[int]:
            return choose.choices(range(VOCABULARY), k=count)

        self.histories = [tokens(PROMPT_TOKENS + OUTPUT_TOKENS) for _ in range(ROWS)]
        self.banned = [tokens(choose.randint(1, 4)) for _ in range(banned_sequences)]
        self.top_k = top_k
        torch.manual_seed(0)
        self.logits = 3 * torch.randn(ROWS, VOCABULARY, device=device)

    def ours(self, words: Collection[str] = ()) -> Callable[[], float]:
        asked = job(
            banned=self.banned,
            bad_words=words,
            temperature=TEMPERATURE,
            repetition_penalty=PENALTY,
            top_k=self.top_k,
            top_p=TOP_P,
        )
        rows = []
        for key, history in enumerate(self.histories):
            prompt, output = np.unique(history[:PROMPT_TOKENS]), history[PROMPT_TOKENS:]
            rows.append(Sequence(Rules(asked, token_bytes()), prompt, key=key))
            for token in output:
                rows[-1].append(token, Held())
        return self._trial(lambda logits: pick_tokens(logits, rows).to_host())

    def theirs(self) -> Callable[[], float]:
        processors = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(PENALTY),
                transformers.NoBadWordsLogitsProcessor(self.banned),
                transformers.TemperatureLogitsWarper(TEMPERATURE),
                *([transformers.TopKLogitsWarper(self.top_k)] if self.top_k else []),
                transformers.TopPLogitsWarper(TOP_P),
            ]
        )
        ids = torch.tensor(self.histories, device=self.logits.device)
        return self._trial(
            lambda logits: processors(ids, logits).softmax(1).multinomial(1).tolist()
        )

    def _trial(self, step: Callable[[torch.Tensor], object]) -> Callable[[], float]:
        def trial() -> float:
            fresh = self.logits.clone()
            return timed(lambda: step(fresh))()

        return trial


@torch.inference_mode()
def compare_steps(device: str) -> None:
    for name, top_k, target in (("with top_k", 50, 20), ("without top_k", 0, 3)):
        step = Step(device, 256, top_k)
        times = in_turn(ROUNDS, step.ours(), step.theirs())
        speed_up(f"One step {name} / logits processors", *times, target)
    # Common words have the most tokens that hold them.
    words = [token_bytes().text(token).strip() for token in range(300, VOCABULARY)]
    words = [word for word in dict.fromkeys(words) if len(word) > 3]
    for name, top_k in (("with top_k", 50), ("without top_k", 0)):
        many, few = (Step(device, 0, top_k).ours(words[:count]) for count in (1024, 16))
        cost(f"One step {name}, 1,024 bad words / 16", *in_turn(5 * ROUNDS, many, few), 1.3)
