"""How large the cache can be, once the scratch of the largest step is set aside."""

from pathlib import Path

import psutil
import torch

from admission.errors import SetupError
from sampler.model.attention import STACK_KEYS
from sampler.model.runner import Runner

# The rest is left for the allocator's own waste.
USABLE_SHARE = 0.9
# A CPU is shared with other programs, and too slow to make use of a larger cache.
CPU_CACHE_BYTES = 2 << 30
# Picking a token keeps copies of a row's logits, some of them in 64 bits.
BYTES_PER_LOGIT = 48
SMALLEST_CACHE = 64
CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def prefill_budget(device: torch.device) -> int:
    """Prompt tokens in a step: enough to keep the device busy, few enough that streams flow."""
    return 256 if device.type == "cpu" else 2048


def size_cache(runner: Runner, sequences: int, context: int, asked: int | None) -> int:
    token_bytes = sum(layer.numbers_per_token for layer in runner.layers) * runner.dtype.itemsize
    spare = free_bytes(runner.device) * USABLE_SHARE - scratch_bytes(runner, sequences, context)
    fits = max(0, int(spare // token_bytes))
    if (asked or SMALLEST_CACHE) > fits:
        raise SetupError(
            f"memory is left for {fits} cache tokens, and {asked or SMALLEST_CACHE} are needed; "
            "lower --cache-tokens, --max-sequences or --context-tokens"
        )
    useful = sequences * context
    if runner.device.type == "cpu":
        useful = min(useful, max(CPU_CACHE_BYTES // token_bytes, min(context, fits // 2)))
    return asked or min(fits, useful)


def scratch_bytes(runner: Runner, sequences: int, context: int) -> int:
    """An upper estimate of what a step allocates, with every number taken as 4 bytes."""
    config, step_tokens = runner.config, prefill_budget(runner.device) + sequences
    logits = sequences * config.vocab_size * BYTES_PER_LOGIT
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    activations = step_tokens * (12 * config.hidden_size + 4 * inner) * 4
    gathered = (
        max(STACK_KEYS, 2 * context) * max(layer.numbers_per_token for layer in runner.layers) * 4
    )
    sharing = max(layer.query_heads // layer.key_shape[0] for layer in runner.layers)
    # Chunks shrink with depth, so prefill's share of the masks doesn't grow with the context.
    mask_cells = prefill_budget(runner.device) * min(context, 4096) + sequences * 2 * context
    return int(logits + activations + gathered + mask_cells * (2 * sharing + 8) * 4)


def free_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    for file in CONTAINER_LIMITS:
        if file.is_file() and (limit := file.read_text().strip()).isdecimal():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
