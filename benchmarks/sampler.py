"""The sampler, through the gRPC service, against transformers with the same dtype and threads."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import click
import torch
import transformers

from benchmarks.measure import in_turn, speed_up, timed
from benchmarks.sampling_step import compare_steps
from tests.support.models import SMOL, make_tiny
from tests.support.processes import Service
from tests.support.requests import request

AT_ONCE = 16
ABOUT_1B = {
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "initializer_range": 0.02,
}


class Work(NamedTuple):
    prompt: list[int]
    new_tokens: int


def ours(service: Service, mixed: list[Work], **params: Any) -> None:
    def one(work: Work) -> None:
        sent = request(work.prompt, max_tokens=work.new_tokens, ignore_eos=True, **params)
        assert list(service.generate(sent))[-1].usage.completion_tokens == work.new_tokens

    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(one, mixed))


def static_batches(model: Any, mixed: list[Work], **options: Any) -> None:
    for start in range(0, len(mixed), AT_ONCE):
        batch = mixed[start : start + AT_ONCE]
        width = max(len(work.prompt) for work in batch)
        padded = [[0] * (width - len(work.prompt)) + work.prompt for work in batch]
        ids = torch.tensor(padded, device=model.device)
        steps = max(work.new_tokens for work in batch)
        made = model.generate(
            ids, attention_mask=ids != 0, max_new_tokens=steps, pad_token_id=0, **options
        )
        assert len(made[0].tolist()) == width + steps


def continuous_batching(model: Any, mixed: list[Work]) -> float:
    """Its start-up is not timed, as ours is not."""
    # The fastest of the sizes that were tried on a CPU. Its own would take all the memory.
    sizes = {"num_blocks": 64, "max_batch_tokens": 512} if model.device.type == "cpu" else {}
    config = transformers.ContinuousBatchingConfig(**sizes)
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(
        generation_config=generation, continuous_batching_config=config
    ) as manager:

        def run(all_work: list[Work]) -> None:
            waiting, wanted = list(all_work), {}
            while waiting or wanted:
                while waiting and len(wanted) < AT_ONCE:
                    prompt, count = waiting.pop(0)
                    wanted[manager.add_request(prompt, max_new_tokens=count)] = count
                result = manager.get_result(timeout=600)
                assert len(result.generated_tokens) == wanted.pop(result.request_id)

        run([Work([5, 6], 2)])
        return timed(lambda: run(mixed))()


def compare_generation(name: str, device: str, dtype: str, rounds: int) -> None:
    choose = random.Random(0)

    def work(prompt_tokens: int, new_tokens: int) -> Work:
        return Work(choose.choices(range(100, 49000), k=prompt_tokens), new_tokens)

    mixed = [work(choose.randint(16, 200), choose.randint(8, 96)) for _ in range(32)]
    long = [work(512, 32)]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    model.generation_config.eos_token_id = None
    flags = ("--device", device, "--dtype", dtype, "--cache-tokens", 8192)
    with Service("--model", name, *flags) as service:
        ours(service, [work(16, 4)])
        static_batches(model, [work(16, 4)])
        served, static, continuous = in_turn(
            rounds,
            timed(lambda: ours(service, mixed, temperature=0)),
            timed(lambda: static_batches(model, mixed)),
            lambda: continuous_batching(model, mixed),
        )
        speed_up("32 mixed requests / generate in static batches", served, static, 1.8)
        speed_up("32 mixed requests / continuous batching", served, continuous, 1.3)
        beams = in_turn(
            rounds,
            timed(lambda: ours(service, long, beam_width=8)),
            timed(lambda: static_batches(model, long, num_beams=8)),
        )
        speed_up("Beam width 8 / generate(num_beams=8)", *beams, 2.5)


@click.command(help=__doc__)
@click.option("--device", default="cpu", show_default=True)
@click.option("--random-1b", is_flag=True, help="Use random weights, and so no network.")
@click.option("--rounds", default=3, show_default=True)
def main(device: str, random_1b: bool, rounds: int) -> None:
    transformers.logging.set_verbosity_error()
    dtype = "float32" if device == "cpu" else "bfloat16"
    hardware = f"{torch.get_num_threads()} threads"
    print(f"{hardware if device == 'cpu' else torch.cuda.get_device_name(device)}, {dtype}")
    compare_steps(device)
    with tempfile.TemporaryDirectory() as folder:
        name = make_tiny(folder, **ABOUT_1B) if random_1b else SMOL
        compare_generation(name, device, dtype, rounds)


if __name__ == "__main__":
    main()
