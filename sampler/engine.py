"""The engine loop's one step: choose the work, run the model, pick tokens, advance each prompt.

Admission sends only what fits, so a job always finds its next page and is never preempted.
"""

import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from admission.internal.v1.sampler_pb2 import Job, Progress
from admission.v1.generation_pb2 import ChoiceDelta
from sampler.decoding.beams import BeamSearch
from sampler.decoding.group import Group
from sampler.decoding.picking import DevicePicks, Picking
from sampler.decoding.rules import Rules
from sampler.decoding.sampled import SampledChoices
from sampler.decoding.sequence import Pick
from sampler.decoding.text import TokenBytes
from sampler.model.batch import Batch
from sampler.model.pages import pages_needed
from sampler.model.runner import Runner
from sampler.schedule import share_prefill

log = logging.getLogger(__name__)

# A beam search's whole output is known only at its end. Each step releases this much of it.
RELEASE_BYTES = 64 * 1024


@dataclass
class _Running:
    id: int
    most_pages: int = 0
    # One for each prompt that has not finished.
    groups: list[Group] = field(default_factory=list)
    # The last deltas of those that have.
    unsent: deque[Iterator[ChoiceDelta]] = field(default_factory=deque)


class Engine:
    def __init__(self, runner: Runner, token_bytes: TokenBytes, prefill_budget: int) -> None:
        self.runner = runner
        self.prefill_budget = prefill_budget
        self._token_bytes = token_bytes
        self._jobs: dict[int, _Running] = {}
        self._progress: dict[int, Progress] = {}

    @property
    def idle(self) -> bool:
        return not (self._jobs or self._progress)

    @property
    def cache_tokens_held(self) -> int:
        return self.runner.pages.held * self.runner.pages.page_tokens

    def add(self, job: Job) -> None:
        running = self._jobs[job.id] = _Running(job.id)
        try:
            rules, pages = Rules(job, self._token_bytes), self.runner.pages
            running.most_pages = sum(
                pages_needed(len(prompt.ids), rules.width, job.max_tokens, pages.page_tokens)
                for prompt in job.prompts
            )
            if sum(each.most_pages for each in self._jobs.values()) > pages.count:
                raise MemoryError("admission sent more than the cache holds")
            kind = BeamSearch if job.beam_width else SampledChoices
            for position, prompt in enumerate(job.prompts):
                running.groups.append(kind(rules, position, prompt.ids, pages))
        except Exception:
            self._fail(running)

    def cancel(self, job_id: int) -> None:
        # A cancel can cross the job's last message.
        if job_id in self._jobs:
            self._remove(self._jobs[job_id])

    def clear(self) -> None:
        for running in list(self._jobs.values()):
            self._remove(running)
        self._progress.clear()

    def step(self) -> list[Progress]:
        """Decode every running sequence by a token, and prefill up to the budget."""
        if computing := [running for running in self._jobs.values() if running.groups]:
            self._run(computing)
        for running in [running for running in self._jobs.values() if running.unsent]:
            self._release(running)
        progress, self._progress = self._progress, {}
        return list(progress.values())

    def launch(
        self, groups: list[Group], chunks: dict[Group, int]
    ) -> tuple[list[Group], DevicePicks | None]:
        """All of a step's device work, which changes nothing that repeating it would trip on.

        Returns the groups that get a token, and their picks, still on the device.
        """
        batch, picking = Batch(), []
        for group in groups:
            if group.add_to(batch, chunks.get(group, 0)):
                picking.append(group)
        rows = [sequence for group in picking for sequence in group.live]
        with torch.inference_mode():
            forward = self.runner.prepare(batch)
            pick = Picking(rows, self.runner.staging) if rows else None
            self.runner.staging.send()
            logits = forward()
            return picking, pick(logits) if pick else None

    def _run(self, jobs: list[_Running]) -> None:
        groups = [group for running in jobs for group in running.groups]
        for group in groups:
            group.skip_cached()
        chunks = share_prefill(groups, self.prefill_budget)
        try:
            picking, on_device = self.launch(groups, chunks)
            picks = iter(on_device.to_host() if on_device else ())
        except Exception:
            self._isolate(jobs)
            return
        for group, count in chunks.items():
            group.computed(count)
        picked = {group: [next(picks) for _ in group.live] for group in picking}
        for running in jobs:
            try:
                self._advance(running, picked)
            except Exception:
                self._fail(running)

    def _advance(self, running: _Running, picked: dict[Group, list[Pick]]) -> None:
        for group in running.groups:
            if group in picked:
                progress = self._progress_of(running)
                deltas = group.advance(picked[group])
                if group.live:
                    progress.deltas.extend(deltas)
                else:
                    running.unsent.append(iter(deltas))
                    progress.cached_tokens += group.cached
                    group.release()
                progress.generated_tokens += len(picked[group])
        running.groups = [group for group in running.groups if group.live]

    def _release(self, running: _Running) -> None:
        progress, size = self._progress_of(running), 0
        while running.unsent and size < RELEASE_BYTES:
            if delta := next(running.unsent[0], None):
                progress.deltas.append(delta)
                size += delta.ByteSize()
            else:
                running.unsent.popleft()
        if not (running.groups or running.unsent):
            self._remove(running)

    def _isolate(self, jobs: list[_Running]) -> None:
        """Repeat a failed step job by job, so that only the job at fault ends."""
        # A device that is itself broken raises here, and the process is replaced.
        torch.zeros(1, device=self.runner.device).item()
        if len(jobs) == 1:
            self._fail(jobs[0])
            return
        for running in jobs:
            self._run([running])

    def _fail(self, running: _Running) -> None:
        log.exception("Job %d failed. The others go on.", running.id)
        self._progress_of(running).failed = True
        self._remove(running)

    def _remove(self, running: _Running) -> None:
        del self._jobs[running.id]
        for group in running.groups:
            group.release()
        self._progress_of(running).gone = True

    def _progress_of(self, running: _Running) -> Progress:
        if running.id not in self._progress:
            self._progress[running.id] = Progress(job_id=running.id)
        return self._progress[running.id]
