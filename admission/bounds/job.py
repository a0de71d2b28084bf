"""The admitted form: the only thing that the sampler's client accepts."""

from dataclasses import dataclass

from admission.bounds.bans import end_ids
from admission.bounds.findings import Findings
from admission.bounds.limits import Room
from admission.bounds.lists import Lists
from admission.bounds.request import Request
from admission.internal.v1.sampler_pb2 import Job
from admission.model import Model
from admission.v1 import verdict_pb2 as pb
from admission.v1.generation_pb2 import TokenSequence

# Dividing logits by less than this overflows them, and changes no choice.
GREEDY_BELOW = 1e-5
MAX_BIAS = 100.0
SAMPLING_ONLY = ("temperature", "top_p", "top_k", "min_p", "seed")


@dataclass(frozen=True)
class Admitted:
    """Built by Review alone, once every bound has passed."""

    job: Job
    cost: pb.Cost

    @property
    def room(self) -> Room:
        return Room(self.cost.sequences, self.cost.prompt_tokens + self.cost.output_tokens)


def fit_to_sampler(request: Request, lists: Lists, findings: Findings) -> None:
    """Clamp what the sampler clamps, and tell the caller of that and of what it won't use."""
    params, spell = request.params, request.spell
    if any(abs(bias) > MAX_BIAS for _, bias in lists.logit_bias):
        clamped = {id_: max(-MAX_BIAS, min(bias, MAX_BIAS)) for id_, bias in lists.logit_bias}
        lists.logit_bias = clamped.items()
        findings.changes["logit_bias"] = clamped
        message = f"{spell('logit_bias')} had values outside -100 to 100, which were clamped."
        findings.adjust(pb.ADJUSTMENT_KIND_CLAMPED, spell("logit_bias"), message)

    unused = SAMPLING_ONLY if params.beam_width else ("length_penalty",)
    for name in unused:
        if getattr(params, name) is not None:
            where = "under" if params.beam_width else "without"
            message = f"{spell(name)} has no effect {where} beam search."
            findings.adjust(pb.ADJUSTMENT_KIND_IGNORED, spell(name), message)


def build_job(
    request: Request,
    lists: Lists,
    prompts: list[list[int]],
    banned: list[tuple[int, ...]],
    max_tokens: int,
    model: Model,
) -> Job:
    params = request.params
    temperature = 1.0 if params.temperature is None else params.temperature
    top_k = params.top_k or 0
    return Job(
        prompts=[TokenSequence(ids=ids) for ids in prompts],
        n=params.n or 1,
        beam_width=params.beam_width or 0,
        length_penalty=1.0 if params.length_penalty is None else params.length_penalty,
        max_tokens=max_tokens,
        min_tokens=params.min_tokens or 0,
        temperature=0.0 if temperature < GREEDY_BELOW else temperature,
        top_p=params.top_p or 1.0,
        top_k=top_k if 0 < top_k < model.vocabulary else 0,
        min_p=params.min_p or 0.0,
        seed=None if params.seed == -1 else params.seed,
        presence_penalty=params.presence_penalty or 0.0,
        frequency_penalty=params.frequency_penalty or 0.0,
        repetition_penalty=params.repetition_penalty or 1.0,
        stop=lists.stop,
        end_token_ids=end_ids(request, lists, model),
        include_stop=params.include_stop_str_in_output,
        banned=[TokenSequence(ids=ids) for ids in banned],
        allowed_token_ids=lists.allowed_token_ids,
        logit_bias=dict(lists.logit_bias),
        logprobs=params.logprobs,
        skip_special_tokens=params.skip_special_tokens,
    )
