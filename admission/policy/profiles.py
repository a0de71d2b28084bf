"""Named sets of limits that a policy starts from."""

from admission.bounds.table import DEFAULTS, Bound
from admission.v1 import verdict_pb2 as pb

PROFILES: dict[str, dict[Bound, float]] = {
    "default": DEFAULTS,
    # What vLLM 0.35 accepts and survives at its own defaults.
    "vllm-0.35": DEFAULTS
    | {
        pb.BOUND_N: 16384,
        pb.BOUND_SEQUENCES: 16384,
        pb.BOUND_BEAM_WIDTH: 10,
        pb.BOUND_STOP_STRINGS: 4,
        # Its 128 slots must also hold the model's end ids.
        pb.BOUND_STOP_TOKEN_IDS: 120,
        # It holds 128 sequences, and makes up to two of each word.
        pb.BOUND_BAD_WORDS: 64,
        pb.BOUND_BAD_WORD_TOKENS: 1024,
        pb.BOUND_LOGIT_BIAS: 1024,
        pb.BOUND_ALLOWED_TOKEN_IDS: 1024,
    },
}
# vLLM accepts far more choices than it can run without stalling everyone else.
PROFILES["vllm"] = {
    bound: min(limit, PROFILES["vllm-0.35"][bound]) for bound, limit in DEFAULTS.items()
}
