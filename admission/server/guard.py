"""What a guard starts from: its policy, and the model that its engine serves."""

import logging
import time

from admission.engines import External
from admission.model import Model
from admission.model.served import NoAnswer, Served, ask_engine, load_served
from admission.policy.policy import Policy
from admission.policy.schema import EngineSection, authorization
from admission.policy.source import PolicySource
from admission.process.errors import SetupError
from admission.server.settings import DEFAULT_ENGINE, Settings

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0


def load_policy(settings: Settings) -> PolicySource:
    """A guard with its own Envoy and no engine anywhere looks where vLLM listens by default."""
    policies = PolicySource(settings.policy, External, settings.engine)
    located = any(each.url or each.metrics_url for each in policies.current.engines.values())
    if located or not settings.own_envoy:
        return policies
    return PolicySource(settings.policy, External, [DEFAULT_ENGINE])


def chosen_by_envoy(policy: Policy) -> str | None:
    """The HOST:PORT of an engine whose replicas the policy leaves to Envoy."""
    page = section.metrics_url if (section := policy.engines.get("")) else None
    return f"{page.host}:{page.port}" if page else None


def learn_model(settings: Settings, policies: PolicySource) -> Model | None:
    """The default model."""
    section = policies.current.engines.get("")
    served = _wait_for(section, patient=not settings.model) if section and section.url else []
    # The policy's own entries say what those names are.
    served = [each for each in served if each.id not in policies.current.models]
    if not (settings.model or served):
        if section and section.url and not policies.current.models:
            log.warning(
                "The engine does not list its model. Give --model, or tokens are estimated."
            )
        return None
    try:
        model = load_served(served, settings.model, settings.revision, settings.context_tokens)
    except SetupError as error:
        if settings.model:
            raise
        says = "%s Tokens are estimated, and the context is unchecked, until you give --model."
        log.warning(says, error)
        return None
    log.info("The model is %s, with a context of %d tokens.", model.name, model.context_tokens)
    return model


def _wait_for(engine: EngineSection, patient: bool) -> list[Served]:
    told = False
    while True:
        try:
            return ask_engine(engine.url, authorization(engine.api_key_file))
        except NoAnswer as error:
            if not patient:
                log.warning("%s. If its context is not the model's, give --context-tokens.", error)
                return []
            if not told:
                says = "%s. Waiting for it. Check --engine, or give --model to start without it."
                log.warning(says, error)
            told = True
        time.sleep(RETRY_SECONDS)
