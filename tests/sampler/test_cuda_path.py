"""What CUDA needs of a step, held without a GPU.

The FlashAttention kernel is stood in for by its contract, written plainly. A graph is stood in
for by the function that it would record, which like a graph goes on reading the same addresses.
"""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sampler import start as starting
from sampler.model import sizing
from sampler.model.attention.flash import FlashAttention
from sampler.model.cache import Cache, Layer
from sampler.model.network import layers_of
from sampler.model.pages import pages_for_room
from sampler.model.paths import ComputePath
from sampler.model.runner import Runner
from sampler.options import Options
from tests.support.engines import DEVICE, add, job, run_all, start
from tests.support.models import make_tiny

RULES = {
    "logit_bias": {9: 1.0},
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.1,
    "min_tokens": 9,
    "banned": [[4], [5, 6]],
    "allowed_token_ids": range(500),
    "logprobs": 2,
}
METHODS = [
    {},
    {"temperature": 1, "top_k": 5, "seed": 1, "n": 3},
    {"temperature": 1, "top_k": 99, "top_p": 0.9, "min_p": 0.01, "seed": 2},
    {"beam_width": 2},
]


def flash_contract(query, keys, values, starts, key_starts, most, most_keys, *_, **named):
    table, lengths = named["block_table"], named["seqused_k"]
    assert {each.dtype for each in (starts, key_starts, table, lengths)} == {torch.int32}
    assert keys.shape[1] % 256 == 0
    assert query.stride(2) == keys.stride(3) == table.stride(1) == 1
    assert len(starts) == len(key_starts) == len(table) + 1 == len(lengths) + 1
    assert starts[-1] == len(query)
    assert starts.diff().max() <= most
    assert lengths.max() <= most_keys
    # The kernel's paths for decoding need -1, which masks nothing and so suits one query alone.
    decodes = most == 1 and named["window_size_left"] < 0
    assert named["window_size_right"] == (-1 if decodes else 0)
    results = []
    for queries, pages, length in zip(
        query.split(starts.diff().tolist()), table, lengths.tolist(), strict=True
    ):
        behind = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
        left = named["window_size_left"]
        seen = (behind >= 0) & (behind <= (length if left < 0 else left))
        states = queries, *(each[pages].flatten(0, 1)[:length] for each in (keys, values))
        result = torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in states), seen, scale=named["scale"], enable_gqa=True
        )
        results.append(result.transpose(0, 1))
    return torch.cat(results), *(torch.zeros(1) for _ in range(4))


@pytest.fixture
def like_cuda(monkeypatch):
    """Starts an engine on CUDA's path, and lists the rows of each replay."""
    replays = []

    def record(forward):
        def replay():
            replays.append(len(logits := forward()))
            return logits

        return replay

    def start_like_cuda(model):
        monkeypatch.setattr(starting, "Recorder", lambda: record)
        path = ComputePath(fused=True, attention=FlashAttention, graphs=True)
        monkeypatch.setattr(starting, "paths_for", lambda _: [path])
        return start(model, device="cpu", max_sequences=16), replays

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_contract, "CPU")
        yield start_like_cuda


def mixed_jobs():
    prompt = [n % 400 + 3 for n in range(530)]
    sizes = zip((250, 512, 530, 253), METHODS, strict=True)
    return [job(prompt[:size], **RULES, **method) for size, method in sizes]


@pytest.mark.parametrize("model", ["tiny", "windowed"])
def test_its_tables_and_buffers_give_what_the_portable_path_gives(request, model, like_cuda):
    def outputs(engine):
        return [[each.token_ids for each in made] for made in run_all(engine, mixed_jobs(), 3)]

    folder = request.getfixturevalue(model)
    expected = outputs(start(folder, device="cpu"))
    engine, replays = like_cuda(folder)
    assert outputs(engine) == expected
    assert {2, 4, 8} <= set(replays)


@pytest.mark.parametrize("context", [8192, 131_072])
def test_an_8b_model_on_a_24_gb_card_keeps_flash_attention(monkeypatch, caplog, context):
    config = transformers.LlamaConfig(vocab_size=128_256, intermediate_size=14_336)
    layers = [Layer((8, 128), (8, 128), 32, None)] * 32
    # An L4 has 22.5 GiB. The weights take 15, and CUDA itself a half.
    monkeypatch.setattr(sizing, "free_bytes", lambda _device: 7 << 30)
    sequences, tokens = sizing.size_cache(
        config, layers, torch.device("cuda"), torch.bfloat16, FlashAttention, Options(), context
    )
    assert sequences >= 24 and tokens >= 1024 * sequences
    assert pages_for_room(tokens, sequences, 256) * 256 * 2**17 < 6 << 30
    assert f"memory holds {sequences} sequences" in caplog.text


class Transfers(TorchDispatchMode):
    uploads = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        leaves = tree_leaves((args, kwargs, result))
        devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dim()}
        self.uploads += len(devices) > 1
        return result


def test_a_step_has_one_upload_and_leaves_one_tensor_to_download(tiny, like_cuda):
    """On the `meta` device tensors have no data, so anything that reads one back raises."""
    engine, _ = like_cuda(tiny)
    for method in METHODS:
        add(engine, job(**RULES, **method))
    engine.step()
    add(engine, job([8] * 10))
    groups = [group for running in engine._jobs.values() for group in running.groups]
    for group in groups[:-1]:
        group.rules._offsets = group.rules._offsets.to("meta")

    meta, pages = torch.device("meta"), engine.runner.pages
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny).to(meta)
    network = ComputePath(fused=True).network(model, 999)
    cache = Cache(layers_of(network, meta), pages, torch.float32, meta)
    engine.runner = Runner(network, FlashAttention, cache, pages, 999)
    with Transfers() as seen:
        _, (table,) = engine.launch(groups, {groups[-1]: 10})
    assert (seen.uploads, table.device) == (1, meta)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU; `make gpu` runs it")
def test_the_real_kernel_and_graphs_agree_with_float32(tmp_path, caplog):
    folder = make_tiny(tmp_path, initializer_range=0.1, head_dim=64)
    forced = [job(list(range(3, 3 + n)), allowed_token_ids=[77], logprobs=0) for n in (9, 250, 520)]
    fast, exact = (
        [
            each.chosen.logprob
            for (choice,) in run_all(start(folder, dtype=dtype), forced, 3)
            for each in choice.logprobs
        ]
        for dtype in ("float16", "float32")
    )
    assert "can't use" not in caplog.text
    assert fast == pytest.approx(exact, abs=0.05)
