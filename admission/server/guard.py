"""The policy that a guard starts from."""

from admission.engines import External
from admission.policy.policy import Policy
from admission.policy.source import ModelSource, PolicySource
from admission.server.settings import DEFAULT_ENGINE, Settings


def load_policy(settings: Settings) -> PolicySource:
    """A guard with its own Envoy and no engine anywhere looks where vLLM listens by default."""
    model = ModelSource(settings.model, settings.revision, settings.context_tokens)
    policies = PolicySource(settings.policy, External, settings.engine, model)
    located = any(each.url or each.metrics_url for each in policies.current.engines.values())
    if located or not settings.own_envoy:
        return policies
    return PolicySource(settings.policy, External, [DEFAULT_ENGINE], model)


def chosen_by_envoy(policy: Policy) -> str | None:
    """The HOST:PORT of an engine whose replicas the policy leaves to Envoy."""
    page = section.metrics_url if (section := policy.engines.get("")) else None
    return f"{page.host}:{page.port}" if page else None
