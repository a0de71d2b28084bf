"""The keys of an engine's requests that no bound measures, and what becomes of each.

With fields.py, this has a row for every field of vLLM 0.32's request models. A key that neither
file has passes, since engines ignore what they don't know and clients add keys all the time.
"""

from collections.abc import Callable, Mapping
from typing import Any

# vLLM looks for a repeat of each length up to the first of these, after every token.
MOST_REPETITION = {"max_pattern_size": 100, "min_count": 100}

Test = Callable[[Any], bool]


def _one_of(*harmless: Any) -> Test:
    return lambda value: value in harmless


def _is_short_search(detection: Any) -> bool:
    return isinstance(detection, dict) and all(
        type(value := detection.get(key, 0)) is int and value <= most
        for key, most in MOST_REPETITION.items()
    )


NONE, EMPTY = _one_of(), _one_of("", [], {}, False)

# SGLang takes these in a body, and also beside the URL of an image or a video.
PATCH_COUNTS = ("max_dynamic_patch", "min_dynamic_patch")

# A guard refuses these, unless the policy has them in `allowed_fields`. Each has a test for the
# values that pass all the same. docs/gateways.md gives the reasons.
REFUSED: dict[str, Test] = {
    "chat_template": EMPTY,
    "background": EMPTY,
    "stream_interval": _one_of(1),
    "repetition_detection": _is_short_search,
    "kv_transfer_params": EMPTY,
    "ec_transfer_params": EMPTY,
    "kv_cache_report_mode": NONE,
    "mm_processor_kwargs": EMPTY,
    "media_io_kwargs": EMPTY,
    "padding": _one_of("do_not_pad", False),
    "watermarking": _one_of(True),
    "logits_processors": EMPTY,
    # SGLang's.
    **dict.fromkeys(("stop_regex", "custom_logit_processor", "custom_params"), EMPTY),
    **dict.fromkeys(("routed_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank"), NONE),
    **dict.fromkeys(("bootstrap_host", "bootstrap_port", "bootstrap_room"), NONE),
    **dict.fromkeys(("rid", "extra_key", "session_params", "lora_path"), EMPTY),
    "return_hidden_states": EMPTY,
    **dict.fromkeys((*PATCH_COUNTS, "images_config", "video_config", "use_audio_in_video"), EMPTY),
    "watermark": _one_of({}, {"enabled": True}),
    # llama.cpp's.
    "id_slot": _one_of(-1),
    "lora": EMPTY,
}
# vLLM also reads some of them from inside these.
INSIDE = {
    "chat_template_kwargs": ("chat_template",),
    "vllm_xargs": ("kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode"),
}

# A guard writes its own value. It does so for `request_id` in Responses alone.
OVERWRITTEN = ("priority", "cache_salt", "request_id")

# A dialect reads these as the prompt, its format or its owner, and the bounds hold what it finds.
READ = (
    *("input", "instructions", "system", "tokens", "previous_input_messages"),
    *("text", "output_config", "reasoning", "thinking", "truncation"),
    *("previous_response_id", "user", "metadata", "include_reasoning"),
)

# These change only the caller's own reply, at no cost that its tokens don't show.
PASSED = (
    *("thinking_token_budget", "parallel_tool_calls", "max_tool_calls", "early_stopping"),
    *("spaces_between_special_tokens", "truncation_side", "guided_decoding_backend", "vllm_xargs"),
    *("return_tokens_as_token_ids", "return_token_ids", "return_token_offsets"),
    *("return_token_strs", "return_prompt_text", "return_mm_kwargs", "mm_payload"),
    *("routed_experts_prompt_start", "include", "enable_response_messages"),
    *("store", "service_tier", "prompt_cache_key", "session_id"),
    *("encoding_format", "embed_dtype", "endianness", "dimensions", "use_activation"),
)


def refused_in(body: Mapping[str, Any]) -> list[str]:
    """The fields of a body that are refused by default. A nested one is `outer.inner`."""
    found = {key: body[key] for key in REFUSED.keys() & body.keys()}
    for outer, keys in INSIDE.items():
        if isinstance(inner := body.get(outer), dict):
            found |= {f"{outer}.{key}": inner.get(key) for key in keys}
    return sorted(
        field
        for field, value in found.items()
        if value is not None and not REFUSED[field.rpartition(".")[2]](value)
    )
