"""Where a step of the engine spends its time, and how near decoding is to the memory's speed."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import torch
from torch.profiler import profile
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.measure import duration, report, timed
from benchmarks.sampler import tokens
from benchmarks.sampling_step import compare_steps
from sampler.engine import Engine
from sampler.model.network import layers_of
from tests.support.engines import add, job, start
from tests.support.models import SMOL, make_tiny

ABOUT_1B = {
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "initializer_range": 0.02,
    "tie_word_embeddings": True,
}
DEPTH, STEPS = 128, 20
PRODUCTS = ("mkldnn::_linear_pointwise", "aten::linear")


def fill(engine: Engine, rows: int, depth: int) -> None:
    engine.clear()
    for _ in range(rows):
        add(engine, job(tokens(depth), max_tokens=200, end_token_ids=[]))
    while len(engine.step()) < rows:
        pass


def step_seconds(engine: Engine) -> float:
    return statistics.median(timed(engine.step)() for _ in range(STEPS))


def copy_speed(device: torch.device) -> float:
    """Bytes read and written in a second by a large copy."""
    source, target = (torch.ones(1 << 28, device=device) for _ in range(2))
    seconds = min(timed(lambda: target.copy_(source)[0].item())() for _ in range(5))
    return 2 * source.nbytes / seconds


def rated_speed(device: torch.device) -> float:
    card = torch.cuda.get_device_properties(device)
    # Kilohertz and bits, with two transfers in a cycle.
    return card.memory_clock_rate * 1e3 * card.memory_bus_width / 8 * 2


def bandwidth(engine: Engine, weight_bytes: int) -> None:
    runner = engine.runner
    on_gpu = runner.device.type == "cuda"
    speed = (rated_speed if on_gpu else copy_speed)(runner.device)
    token_bytes = runner.cache.keys[0].itemsize * sum(
        layer.numbers_per_token for layer in layers_of(runner.network, runner.device)
    )
    for rows in (1, 64):
        fill(engine, rows, DEPTH)
        seconds = step_seconds(engine)
        share = (weight_bytes + rows * DEPTH * token_bytes) / seconds / speed
        work = f"Decoding {rows} rows / {speed / 1e9:.0f} GB/s of memory bandwidth"
        report(work, duration(seconds), share, at_least=0.6 if on_gpu else None)


def shares(engine: Engine, work: str, begin: Callable[[], object], steps: int) -> None:
    """The profiler slows all else, so the whole step is timed without it."""
    begin()
    seconds = timed(lambda: [engine.step() for _ in range(steps)])()
    begin()
    with profile() as profiled:
        for _ in range(steps):
            engine.step()
    spent = sum(each.cpu_time_total for each in profiled.key_averages() if each.key in PRODUCTS)
    report(f"{work}: the weights' products / all", duration(seconds / steps), spent / 1e6 / seconds)


def host_work(folder: str, device: str) -> None:
    """With a model so small that a step is nearly all Python."""
    engine = start(
        make_tiny(folder, vocab_size=256), device=device, cache_tokens=60_000, max_sequences=256
    )
    for rows in (1, 256):
        engine.clear()
        for _ in range(rows):
            add(engine, job([5], max_tokens=200, end_token_ids=[]))
        seconds = step_seconds(engine)
        report(f"A tiny model's step of {rows} rows, ms", "", seconds * 1e3)


@click.command(help=__doc__)
@click.option("--device", default="cpu", show_default=True)
@click.option("--random-1b", is_flag=True, help="Use random weights, and so no network.")
def main(device: str, random_1b: bool) -> None:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    hardware = f"{torch.get_num_threads()} threads"
    print(f"{hardware if device == 'cpu' else torch.cuda.get_device_name(device)}, {dtype}")
    with tempfile.TemporaryDirectory() as folder:
        name = make_tiny(folder, **ABOUT_1B) if random_1b else SMOL
        engine = start(name, device=device, dtype=str(dtype).split(".")[1], cache_tokens=24_000)
        bandwidth(engine, parameters(name) * dtype.itemsize)
        if device == "cpu":
            for rows in (1, 16):
                shares(engine, f"Decoding {rows} rows", partial(fill, engine, rows, DEPTH), STEPS)
            engine.clear()
            shares(
                engine,
                "A 1,500-token prompt",
                lambda: add(engine, job(tokens(1500), max_tokens=1)),
                4,
            )
        host_work(str(Path(folder, "tiny")), device)
    compare_steps(device)


def parameters(name: str) -> int:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).num_parameters()


if __name__ == "__main__":
    main()
