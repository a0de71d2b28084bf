"""What a policy may say about targets, `when_late` and fallbacks."""

import pytest
from click.testing import CliRunner

from admission.cli.validate import validate
from admission.engines import External
from admission.policy.changes import describe_change
from admission.policy.policy import build_policy, read_policy
from admission.process.errors import SetupError


def models(**fallbacks):
    lines = (f"  {name}: {{path: x, fallback: {to}}}\n" for name, to in fallbacks.items())
    return f"models:\n{''.join(lines)}"


@pytest.fixture
def validated(tmp_path):
    def run(policy):
        (tmp_path / "policy.yaml").write_text(policy)
        return CliRunner().invoke(validate, [str(tmp_path / "policy.yaml")])

    return run


@pytest.mark.parametrize(
    ("policy", "says"),
    [
        ("tenants: {a: {when_late: refuse}}", "refuse needs a target"),
        (models(a="b"), "must be a key of models, and 'b' is none"),
        (models(a="''"), "must be a key of models"),
        (models(a="a"), "leads in a circle: a to a"),
        (models(a="b", b="c", c="b"), "leads in a circle: b to c to b"),
    ],
)
def test_a_mistake_is_named(policy, says):
    with pytest.raises(SetupError, match=says):
        read_policy(policy.encode(), External)


@pytest.mark.parametrize(
    ("target", "says"),
    [
        ("tokens_per_second: 0.04", "is 0.04. If you meant seconds a token, write 25."),
        ("tokens_per_second: 1500", "is 1500. If you meant tokens a minute, write 25."),
        ("first_token_seconds: 500", "is 500. If you meant milliseconds, write 0.5."),
        ("first_token_seconds: 30, tokens_per_second: 1", None),
    ],
)
def test_validate_questions_a_target_in_another_unit_and_accepts_it(validated, target, says):
    done = validated(f"tenants: {{chat: {{target: {{{target}}}}}}}")
    assert (done.exit_code, "is valid" in done.stdout) == (0, True)
    key = target.partition(":")[0]
    assert done.stderr == (f"Warning: tenants.chat.target.{key} {says}\n" if says else "")


def test_a_reload_says_that_when_late_and_a_fallback_changed():
    def policy(when_late, fallback):
        tenants = (
            f"tenants: {{chat: {{target: {{first_token_seconds: 1}}, when_late: {when_late}}}}}"
        )
        text = models(a=fallback, b="null") + tenants
        return build_policy(read_policy(text.encode(), External), External)

    said = describe_change(policy("serve", "null"), policy("refuse", "b"))
    assert said == "when_late from serve to refuse for: chat; Fallbacks changed: a."
