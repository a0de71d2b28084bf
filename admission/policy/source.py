"""The policy in force, with the models that it names."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from admission.model import Model
from admission.model.served import NoAnswer, ask_engine, load_served
from admission.policy.changes import describe_change
from admission.policy.policy import BackendKind, Policy, build_policy
from admission.policy.schema import ModelSection, authorization
from admission.process.errors import SetupError
from admission.process.reloading import Reloaded

log = logging.getLogger(__name__)


class _ModelSource(NamedTuple):
    path: str | None
    revision: str | None
    context_tokens: int | None
    # Of the engine that knows what is left out.
    urls: tuple[str, ...] = ()
    api_key_file: Path | None = None

    def load(self) -> Model:
        try:
            served = ask_engine(self.urls, authorization(self.api_key_file)) if self.urls else []
        except NoAnswer as error:
            if not self.path:
                raise SetupError(f"{error}, so give the model's folder or hub name") from error
            log.warning(
                "%s. If its context is not that of %s, give context_tokens.", error, self.path
            )
            served = []
        return load_served(served, self.path, self.revision, self.context_tokens)


class PolicySource(Reloaded[Policy]):
    kind = "policy"

    def __init__(
        self, path: Path | None, kind: BackendKind, engine_url: Sequence[str] = ()
    ) -> None:
        self._backend_kind, self._engine_url = kind, engine_url
        self._models: dict[_ModelSource, Model] = {}
        # Raises SetupError for a policy that this process could not put in force.
        self.vet: Callable[[Policy], None] = lambda _: None
        super().__init__(path)

    def build(self, content: bytes) -> Policy:
        models: dict[_ModelSource, Model] = {}

        def load(section: ModelSection) -> Model:
            source, engine = (
                _ModelSource(section.path, section.revision, section.context_tokens),
                section.engine,
            )
            if engine and engine.url and not (section.path and section.context_tokens):
                source = source._replace(urls=engine.url, api_key_file=engine.api_key_file)
            models[source] = models.get(source) or self._models.get(source) or source.load()
            return models[source]

        policy = build_policy(content, self._backend_kind, load, self._engine_url)
        self.vet(policy)
        self._models = models
        return policy

    def describe_change(self, before: Policy) -> str:
        return f"({self.current.digest}). {describe_change(before, self.current)}"
