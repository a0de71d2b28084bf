"""How large the cache can be, once the scratch of the largest step is set aside."""

import logging
from pathlib import Path

import psutil
import torch
from transformers import PretrainedConfig

from admission.process.errors import SetupError
from sampler.model.attention.backend import Attention
from sampler.model.cache import Layer
from sampler.model.packing import HAS_MATRIX_UNIT
from sampler.model.pages import pages_for_room
from sampler.options import Options

log = logging.getLogger(__name__)

# The rest is left for the allocator's own waste.
USABLE_SHARE = 0.9
# A CPU is shared with other programs, and too slow to make use of a larger cache.
CPU_CACHE_BYTES = 2 << 30
# Picking a token keeps copies of a row's logits, some of them in 64 bits.
BYTES_PER_LOGIT = 48
# A key that is read in place has two indices and a few scores, for each head.
BYTES_PER_OWN_KEY = 32
SMALLEST_CACHE = 64
CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def prefill_budget(device: torch.device, dtype: torch.dtype) -> int:
    """Prompt tokens in a step: enough to keep the device busy, few enough that streams flow."""
    fast = device.type != "cpu" or (HAS_MATRIX_UNIT and dtype == torch.bfloat16)
    return 2048 if fast else 512


def size_cache(
    config: PretrainedConfig,
    layers: list[Layer],
    device: torch.device,
    dtype: torch.dtype,
    attention: type[Attention],
    options: Options,
    context: int,
) -> tuple[int, int]:
    """The sequences and tokens that admission may hand out.

    The cache also has spare pages for each sequence. Where pages are large and memory is short,
    those would take all of it, so fewer sequences run.
    """
    asked, free = options.cache_tokens, free_bytes(device) * USABLE_SHARE
    token_bytes = sum(layer.numbers_per_token for layer in layers) * dtype.itemsize
    prefill, scratch_context = (
        prefill_budget(device, dtype),
        context if attention.needs_scratch else 0,
    )
    for sequences in range(options.max_sequences, 0, -1):
        scratch = scratch_bytes(config, layers, prefill, sequences, scratch_context)
        waste = pages_for_room(0, sequences, attention.page_tokens) * attention.page_tokens
        fits = max(0, int((free - scratch) // token_bytes) - waste)
        if fits >= (asked or 2 * waste):
            break
    if (asked or SMALLEST_CACHE) > fits:
        raise SetupError(
            f"memory is left for {fits} cache tokens, and {asked or SMALLEST_CACHE} are needed; "
            "lower --cache-tokens, --max-sequences or --context-tokens"
        )
    if sequences < options.max_sequences:
        says = "With %s, memory holds %d sequences, and not the %d of --max-sequences."
        log.warning(says, attention.name, sequences, options.max_sequences)
    useful = sequences * context
    if device.type == "cpu":
        useful = min(useful, max(CPU_CACHE_BYTES // token_bytes - waste, min(context, fits // 2)))
    return sequences, asked or min(fits, useful)


def scratch_bytes(
    config: PretrainedConfig, layers: list[Layer], prefill: int, sequences: int, context: int
) -> int:
    """An upper estimate of what a step allocates, with every number taken as 4 bytes."""
    logits = sequences * config.vocab_size * BYTES_PER_LOGIT
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    activations = (prefill + sequences) * (12 * config.hidden_size + 4 * inner) * 4
    # The rest is portable attention's. FlashAttention needs none of it, and passes a context of 0.
    gathered = context * max(layer.numbers_per_token for layer in layers) * 4
    heads = max(layer.query_heads for layer in layers)
    sharing = max(layer.query_heads // layer.key_shape[0] for layer in layers)
    # Chunks shrink with depth, so their masks don't grow with the context.
    masks = prefill * min(context, 4096) * (sharing + 3) * 4
    scores = sequences * heads * (context * 4 + min(context, 4096) * BYTES_PER_OWN_KEY)
    return int(logits + activations + gathered + masks + scores)


def free_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    for file in CONTAINER_LIMITS:
        if file.is_file() and (limit := file.read_text().strip()).isdecimal():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
