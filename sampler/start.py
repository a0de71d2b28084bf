"""From options to an engine that has proved itself on its model."""

import logging
import time

from admission.checkpoint import context_of, fingerprint, locate
from admission.errors import SetupError
from admission.internal.v1.sampler_pb2 import Hello
from sampler.decoding.text import TokenBytes
from sampler.engine import Engine
from sampler.model.cache import Cache
from sampler.model.load import FILES, choose_device, load_weights
from sampler.model.packing import limit_kernel_caches, pack_linear_layers
from sampler.model.runner import Runner
from sampler.model.sizing import prefill_budget, size_cache
from sampler.model.vetting import check_against, check_layers, reference_logits
from sampler.options import Options

log = logging.getLogger(__name__)


def start_engine(options: Options) -> tuple[Engine, Hello]:
    began = time.monotonic()
    limit_kernel_caches()
    device = choose_device(options.device)
    try:
        identity = fingerprint(folder := locate(options.model, options.revision, FILES))
    except SetupError as error:
        raise SetupError(f"it can't load {options.model}: {error}") from error
    model = load_weights(folder, device, options.dtype)
    config, dtype = model.config.get_text_config(), model.dtype
    context = context_of(config.to_dict(), options.context_tokens)

    expected = reference_logits(model, context)
    pack_linear_layers(model)
    runner = Runner(model)
    check_layers(config, runner.layers, context)
    check_against(runner, expected, context)

    tokens = size_cache(runner, options.max_sequences, context, options.cache_tokens)
    cache = Cache(runner.layers, tokens, dtype, device)
    token_bytes = TokenBytes(folder / "tokenizer.json", config.vocab_size)
    engine = Engine(runner, cache, token_bytes, prefill_budget(device))
    hello = Hello(
        model=options.model,
        fingerprint=identity,
        context_tokens=context,
        sequences=options.max_sequences,
        cache_tokens=tokens,
        hardware=f"{device} in {str(dtype).removeprefix('torch.')}",
        load_seconds=time.monotonic() - began,
    )
    log.info("Loaded the weights in %.1f seconds.", hello.load_seconds)
    return engine, hello
