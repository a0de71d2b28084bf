"""The requests that cost the most to judge under the default limits."""

import random
from collections.abc import Callable
from string import ascii_lowercase
from typing import Any

from admission.bounds.table import MIB
from benchmarks.measure import cost, in_turn
from benchmarks.rig import ROUNDS, Rig, wire
from tests.support.requests import request

FULL = 8 * MIB - 1000
choose = random.Random(0)


def word(letters: int) -> str:
    return "".join(choose.choices(ascii_lowercase, k=letters))


def filled(start: bytes, item: bytes, end: bytes) -> bytes:
    return start + b",".join([item] * (FULL // (len(item) + 1))) + end


COSTLIEST: dict[str, Callable[[], Any]] = {
    "One endless word, 660 KB": lambda: request(word(660_000)),
    "One word that just fits": lambda: request(word(12_000)),
    "600 KB of spaces": lambda: request(" " * choose.randint(599_000, 600_000)),
    "8 MB of a byte that has no token": lambda: request("\x04" * FULL),
    "4,096 tiny messages": lambda: request([("user", word(1)) for _ in range(4096)]),
    "8 MB in 4,096 messages": lambda: request([("user", word(2000))] * 4096),
    "1,024 bad words of 256 bytes": lambda: request(bad_words=[word(256) for _ in range(1024)]),
    "1,024 bad words that just fit": lambda: request(bad_words=[word(11) for _ in range(1024)]),
    "16,384 bad sequences of 256, all alike": lambda: request(
        bad_token_sequences=[[5] * 256] * 16384
    ),
    "262,144 allowed ids, 16 of each": lambda: request(allowed_token_ids=[*range(16384)] * 16),
    "1,024 prompts, a million tokens": lambda: request(
        *(word(1500) for _ in range(1024)), max_tokens=1
    ),
    "8 MB of empty prompts": lambda: request(*[""] * (FULL // 4)),
    "8 MB of [] in an unknown key": lambda: filled(b'{"prompt":"a","x":[', b"[]", b"]}"),
    "8 MB of empty content parts": lambda: filled(
        b'{"messages":[{"role":"user","content":[', b'""', b"]}]}"
    ),
    "8 MB of token ids, to be truncated": lambda: filled(
        b'{"truncate_prompt_tokens":9,"prompt":[', b"1.0", b"]}"
    ),
    "1,024 prompts with a long suffix": lambda: {
        "prompt": ["a"] * 1024,
        "suffix": word(12_000),
        "truncate_prompt_tokens": 1,
    },
    "8 MB of tools": lambda: filled(b'{"prompt":"a","tools":[', b"{}", b"]}"),
}


def compare_costliest(rig: Rig, full_context: float) -> None:
    print("The costliest requests / a full context, plus parsing")
    for name, make in COSTLIEST.items():
        verdict, wires = rig.verdict(wire(make())), [wire(make()) for _ in range(ROUNDS)]
        ours, parsing = in_turn(3, rig.ours(wires, verdict), rig.parsing(wires))
        cost(f"  {name} ({verdict})", ours, full_context + parsing)
