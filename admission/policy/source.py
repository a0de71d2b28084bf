"""The policy in force, and keeping it in step with its file."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from admission.errors import SetupError
from admission.model import Model
from admission.model.served import NoAnswer, ask_engine, load_served
from admission.policy.changes import describe_change
from admission.policy.policy import BackendKind, Policy, build_policy
from admission.policy.schema import ModelSection, says_nothing

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
# A file must stay the same for so many, or it might be half written.
STEADY_POLLS = 4
# A rejected file is tried again this often, in case a model that it names has arrived.
RETRY_POLLS = 60

# A path, a revision, a context, and the URLs of the engine that knows those that are left out.
ModelFiles = tuple[str | None, str | None, int | None, tuple[str, ...]]


class PolicySource:
    def __init__(
        self, path: Path | None, kind: BackendKind, engine_url: Sequence[str] = ()
    ) -> None:
        self._engine_url = engine_url
        self._path = path
        self._kind = kind
        self._models: dict[ModelFiles, Model] = {}
        # Whether the file as it stands is the policy in force.
        self.in_step = True
        self._content = self._read()
        self.current = self._build(self._content)

    async def watch(self, on_reload: Callable[[], Awaitable[None]]) -> None:
        """Compare content, which follows a ConfigMap's symlink swap where inotify would not."""
        previous, steady_polls = self._content, 0
        while True:
            await asyncio.sleep(POLL_SECONDS)
            content = await asyncio.to_thread(self._read)
            steady_polls = steady_polls + 1 if content == previous else 0
            previous = content
            is_new = content != self._content or not self.in_step
            if is_new and steady_polls % RETRY_POLLS == STEADY_POLLS:
                await self._reload(content)
                await on_reload()

    async def _reload(self, content: bytes | str) -> None:
        self._content, before = content, self.current
        if isinstance(content, bytes) and says_nothing(content):
            content = "it is empty; write {} to drop every tenant and limit"
        try:
            self.current = await asyncio.to_thread(self._build, content)
        except Exception as error:  # Whatever is wrong with a file, the service goes on.
            self.in_step = False
            log.error("%s The last good policy (%s) stays in force.", error, self.current.digest)
        else:
            self.in_step = True
            changed = await asyncio.to_thread(describe_change, before, self.current)
            log.info("Reloaded the policy %s (%s). %s", self._path, self.current.digest, changed)

    def _read(self) -> bytes | str:
        """The file's content, or why it can't be read."""
        try:
            return self._path.read_bytes() if self._path else b""
        except OSError as error:
            return error.strerror or str(error)

    def _build(self, content: bytes | str) -> Policy:
        models: dict[ModelFiles, Model] = {}

        def load(section: ModelSection) -> Model:
            asks = section.engine and not (section.path and section.context_tokens)
            urls = section.engine.url if section.engine and asks else ()
            files = (section.path, section.revision, section.context_tokens, urls)
            models[files] = models.get(files) or self._models.get(files) or _load(*files)
            return models[files]

        try:
            if isinstance(content, str):
                raise SetupError(content)
            policy = build_policy(content, self._kind, load, self._engine_url)
        except SetupError as error:
            raise SetupError(
                f"Bad policy {self._path or 'from --engine'}: {str(error).rstrip('.')}."
            ) from error
        self._models = models
        return policy


def _load(
    path: str | None, revision: str | None, context: int | None, urls: Sequence[str]
) -> Model:
    try:
        served = ask_engine(urls) if urls else []
    except NoAnswer as error:
        if not path:
            raise SetupError(f"{error}, so give the model's folder or hub name here") from error
        log.warning("%s. %s has its own context, unless you give context_tokens.", error, path)
        served = []
    return load_served(served, path, revision, context)
