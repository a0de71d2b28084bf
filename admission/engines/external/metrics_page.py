"""An engine's load, from its Prometheus page."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from admission.scheduler.load import Load

GAUGES = {
    "running": (
        "vllm:num_requests_running",
        "sglang:num_running_reqs",
        "llamacpp:requests_processing",
    ),
    "waiting": ("vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred"),
    "waiting_by_reason": ("vllm:num_requests_waiting_by_reason",),
    "cache": ("vllm:kv_cache_usage_perc", "sglang:token_usage"),
    "cache_tokens": ("vllm:cache_config_info", "sglang:max_total_num_tokens"),
}
COUNTERS = {
    "made": (
        *("vllm:generation_tokens_total", "sglang:generation_tokens_total"),
        "llamacpp:tokens_predicted_total",
    ),
    "first_tokens": ("vllm:time_to_first_token_seconds_count",),
    "token_seconds": ("vllm:inter_token_latency_seconds_sum",),
    # SGLang counts a prompt only when its request ends, and llama.cpp leaves cached tokens out.
    "read": ("vllm:prompt_tokens_total",),
    "read_cached": ("vllm:prompt_tokens_cached_total",),
    # These two rise when a prompt is first scheduled.
    "looked_up": ("vllm:prefix_cache_queries_total",),
    "found": ("vllm:prefix_cache_hits_total", "vllm:external_prefix_cache_hits_total"),
}
SERIES = {name: figure for figure, names in (GAUGES | COUNTERS).items() for name in names}
PREFIXES = tuple(name + end for name in SERIES for end in "{ ")


class PageLost(Exception):
    """`status` is that of the answer, if one came. `refused` says that no connection was made."""

    def __init__(self, cause: str, status: int = 0, refused: bool = False) -> None:
        super().__init__(cause)
        self.status, self.refused = status, refused


def parse(page: str) -> Load:
    # A page has thousands of lines, and the parser is slow.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(PREFIXES))
    try:
        samples = [s for family in text_string_to_metric_families(wanted) for s in family.samples]
    except ValueError as error:
        raise PageLost("it is not in Prometheus' format") from error
    ranks: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for sample in samples:
        if sample.labels.get("reason", "capacity") != "capacity":
            continue
        if not 0 <= (value := _value(sample)) < math.inf:
            continue
        figure, rank = (
            SERIES[sample.name],
            sample.labels.get("engine", sample.labels.get("dp_rank", "")),
        )
        # SGLang repeats a gauge for each tensor-parallel rank, and has a row for each priority
        # beside the total. So within a data-parallel rank, the largest row is the whole.
        seen = ranks[figure].get(rank, 0)
        ranks[figure][rank] = max(seen, value) if figure in GAUGES else seen + value
    if not (ranks["running"] and ranks["waiting"]):
        raise PageLost("it shows no queue of vLLM, SGLang or llama.cpp")
    total = {figure: sum(values.values()) for figure, values in ranks.items()}
    return Load(
        running=total["running"],
        waiting=total.get("waiting_by_reason", total["waiting"]),
        cache=fmean(ranks["cache"].values() or [0]),
        made=total.get("made", 0) - total.get("first_tokens", 0),
        cache_tokens=total.get("cache_tokens", 0),
        read=total.get("read"),
        read_cached=total.get("read_cached", 0),
        begun=total.get("looked_up", 0) - total.get("found", 0),
        token_seconds=total.get("token_seconds", 0),
    )


def together(loads: Sequence[Load]) -> Load:
    """Of several replicas among which somebody else chooses."""
    sums = (None if None in each else sum(each) for each in zip(*loads, strict=True))
    return Load._make(sums)._replace(cache=fmean(each.cache for each in loads))


def _value(sample: Sample) -> float:
    if sample.name != "vllm:cache_config_info":
        return sample.value
    size = sample.labels.get("kv_cache_size_tokens", "")
    return int(size) if size.isdecimal() else math.nan
