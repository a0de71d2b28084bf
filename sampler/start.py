"""From options to an engine that has proved itself on its model."""

import logging
import time

import torch
from torch import nn
from transformers import PreTrainedModel

from admission.internal.v1.sampler_pb2 import Hello
from admission.model.checkpoint import context_of, fingerprint, locate
from admission.process.errors import SetupError
from sampler.decoding.text import TokenBytes
from sampler.engine import Engine
from sampler.model.cache import Cache
from sampler.model.graphs import Recorder, graph_sizes
from sampler.model.load import FILES, choose_device, first_line, load_weights
from sampler.model.network import layers_of
from sampler.model.packing import keep_scratch_memory, limit_kernel_caches
from sampler.model.pages import Pages, pages_for_room
from sampler.model.paths import ComputePath, paths_for, why_no_faster
from sampler.model.runner import Runner
from sampler.model.sizing import prefill_budget, size_cache
from sampler.model.vetting import Trial, check_layers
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
    trial, paths = Trial(model, context), paths_for(model)
    why = why_no_faster(model)

    for path in paths:
        try:
            runner, sequences, tokens = _build(model, path, options, context, trial)
            break
        except Exception as error:  # Each architecture and kernel fails in its own way.
            reason = first_line(error)
            if path is paths[-1] and isinstance(error, SetupError):
                raise
            if path is paths[-1]:
                raise SetupError(
                    f"it can't run this {config.model_type} model: {reason}"
                ) from error
            log.warning("The sampler can't use %s (%s). It tries a slower way.", path, reason)
            why = f"a faster way failed ({reason})"
        # A path rearranges the weights, so the next one starts from the files.
        nn.Module.to(model, "meta")
        model = load_weights(folder, device, options.dtype)

    # Only now, so that what loading needed has gone back.
    keep_scratch_memory()
    token_bytes = TokenBytes(folder / "tokenizer.json", config.vocab_size)
    engine = Engine(runner, token_bytes, prefill_budget(device, dtype))
    hello = Hello(
        model=options.model,
        fingerprint=identity,
        context_tokens=context,
        sequences=sequences,
        cache_tokens=tokens,
        hardware=f"{device} in {str(dtype).removeprefix('torch.')} ({path})",
        load_seconds=time.monotonic() - began,
    )
    log.info("The sampler uses %s, since %s.", path, why)
    log.info("Loaded the weights in %.1f seconds.", hello.load_seconds)
    return engine, hello


@torch.no_grad()
def _build(
    model: PreTrainedModel, path: ComputePath, options: Options, context: int, trial: Trial
) -> tuple[Runner, int, int]:
    """A runner that has passed the trial, and the sequences and cache tokens that it holds."""
    config, device = model.config.get_text_config(), model.device
    dtype, page_tokens = path.attention.cache_dtype or model.dtype, path.attention.page_tokens
    network = path.network(model, context)
    layers = layers_of(network, device)
    check_layers(config, layers, context)
    sequences, tokens = size_cache(config, layers, device, dtype, path.attention, options, context)
    pages = Pages(max(pages_for_room(tokens, sequences, page_tokens), Trial.PAGES), page_tokens)
    runner = Runner(network, path.attention, Cache(layers, pages, dtype, device), pages, context)
    if path.graphs:
        runner.record_graphs(graph_sizes(sequences), Recorder())
    trial.check(runner)
    return runner, sequences, tokens
