"""What a GPU needs of a step, held without one.

On the `meta` device tensors have no data, so anything that reads one back raises. A step
that runs there makes no copy to the host, and `to_host` then makes the only one.
"""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sampler.decoding.picking import DevicePicks
from sampler.engine import Engine
from sampler.model.cache import Cache
from sampler.model.runner import Runner
from tests.support.engines import add, job, start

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
    {"temperature": 1, "top_k": 5},
    {"temperature": 1, "top_k": 99, "top_p": 0.9, "min_p": 0.01},
    {"beam_width": 2},
]


class Watch(TorchDispatchMode):
    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.dim()}) <= 1, (
            f"{function} mixes devices"
        )
        return function(*args, **kwargs or {})


def step_on_meta(tiny):
    """A step that decodes by every method and prefills too. Returns its picks."""
    engine = start(tiny, device="cpu")
    for method in METHODS:
        add(engine, job(**RULES, **method))
    engine.step()
    add(engine, job([8] * 10))
    groups = [group for running in engine._jobs.values() for group in running.groups]
    for group in groups:
        group.rules._offsets = None

    runner = Runner(transformers.AutoModelForCausalLM.from_pretrained(tiny).to("meta"))
    on_meta = Engine(runner, Cache(runner.layers, 4096, runner.dtype, runner.device), None, 256)
    with Watch():
        _, picks = on_meta.launch(groups, {groups[-1]: 10})
    return picks


def test_a_step_stays_on_its_device_and_leaves_one_tensor_to_copy(tiny):
    picks = step_on_meta(tiny)
    assert DevicePicks._fields == ("table",)
    assert picks.table.device.type == "meta"
    with pytest.raises(NotImplementedError, match="meta"):
        picks.to_host()
