"""The policy in force, with the models that it names and what their engines say of them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from admission.model.model import Model, without_files
from admission.model.served import Base, Facts, base_for, load_served
from admission.policy.changes import describe_change
from admission.policy.policy import BackendKind, Policy, build_policy, read_policy
from admission.policy.schema import PolicyFile
from admission.process.errors import SetupError
from admission.process.reloading import Reloaded

log = logging.getLogger(__name__)


class ModelSource(NamedTuple):
    path: str | None = None
    revision: str | None = None
    context_tokens: int | None = None
    base: Base | None = None

    def load(self, setting: str) -> Model | None:
        """`setting` is where an operator gives the path, which must be right if it is given."""
        base = self.base
        if self.path or base:
            try:
                return load_served(base, self.path, self.revision, self.context_tokens)
            except SetupError as error:
                if self.path:
                    raise SetupError(f"{setting}: {error}") from error
                log.warning("%s Its tokens are estimated until you give %s.", error, setting)
        context = self.context_tokens or (base and base.context_tokens)
        return without_files(base.id if base else "", context) if context else None


NO_MODEL = ModelSource()


class PolicySource(Reloaded[Policy]):
    kind = "policy"

    def __init__(
        self,
        path: Path | None,
        kind: BackendKind,
        engine_url: Sequence[str] = (),
        default: ModelSource = NO_MODEL,
    ) -> None:
        """The last two are from a guard's command line."""
        self._backend_kind, self._engine_url, self._default = kind, engine_url, default
        self.facts: Facts = {}
        self._models: dict[ModelSource, Model | None] = {}
        # Raises SetupError for a policy that this process could not put in force.
        self.vet: Callable[[Policy], None] = lambda _: None
        super().__init__(path)

    async def learn(self, facts: Facts) -> None:
        """Returns once the policy in force is built on them."""
        async with self.changing:
            if facts != self.facts:
                self.facts = facts
                await self.rebuild()

    def build(self, content: bytes) -> Policy:
        file = read_policy(content, self._backend_kind, self._engine_url)
        loaded: dict[ModelSource, Model | None] = {}

        def load(source: ModelSource, setting: str) -> Model | None:
            known = loaded if source in loaded else self._models
            loaded[source] = known[source] if source in known else source.load(setting)
            return loaded[source]

        models = {}
        for name, each in file.models.items():
            base = base_for(each.served_as or name, self._bases(file, name))
            source = ModelSource(each.path, each.revision, each.context_tokens, base)
            models[name] = load(source, f"models.{name}.path")
        # The policy's own entries say what their names are.
        taken = file.names_taken
        bases = self._bases(file, "")
        roots = {each.root for each in bases if each.id in taken and each.root}
        base = next((e for e in bases if e.id not in taken and e.root not in roots), None)
        default = load(self._default._replace(base=base), "--model")
        policy = build_policy(file, self._backend_kind, models, default, content)
        self.vet(policy)
        self._models = loaded
        return replace(policy, facts=self.facts)

    def describe_change(self, before: Policy) -> str:
        return f"({self.current.digest}). {describe_change(before, self.current)}"

    def _bases(self, file: PolicyFile, name: str) -> list[Base]:
        urls = engine.url if (engine := file.engines.get(name)) else ()
        return [base for url in urls for base in self.facts.get(url, ())]
