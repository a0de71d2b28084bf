import time

from tests.support.processes import eventually, guard
from tests.support.requests import request


def test_a_limit_is_observed_audited_and_then_enforced_without_a_restart():
    five_stops = request(stop=list("abcde"))
    with guard(policy="mode: observe\nlimits: {stop_strings: 4}") as service:

        def change_to(policy):
            def hashes():
                return [s.labels for s in service.samples() if s.name == "admission_policy_info"]

            before = hashes()
            service.policy.write_text(policy)
            eventually(lambda: hashes() != before)

        assert service.check(five_stops).admission.audited
        change_to("audit_limits: {stop_strings: 4}")
        assert service.check(five_stops).admission.audited
        assert service.metric("admission_audited_total", bound="stop_strings") == 2

        change_to("limits: {stop_strings: 4}\ntenants: {new: {}}")
        assert service.check(five_stops).refusal.violations
        assert service.metric("admission_bound_limit", bound="stop_strings") == 4
        assert service.metric("admission_refusals_total", tenant="new") == 0

        service.policy.write_text("limits: {stop_string: 9}")
        eventually(lambda: service.metric("admission_policy_reload_ok") == 0)
        service.wait_for_line("limits.stop_string: unknown key")
        assert service.check(five_stops).refusal.violations


def test_an_emptied_or_half_written_file_drops_nothing_and_a_change_is_logged():
    whole = "tenants:\n  a: {limits: {n: 2}}\n  b: {limits: {n: 2}}\n"
    with guard(policy=whole) as service:
        service.policy.write_text("# tenants:\n")
        service.wait_for_line("it is empty")
        assert service.check(request(n=3), "b").HasField("refusal")
        service.policy.write_text(whole.rpartition("  b")[0])
        time.sleep(1.2)
        service.policy.write_text(whole.replace("2", "3") + "  c: {}\n")
        (said,) = service.wait_for_line(r"Reloaded the policy \S+ \S+ (.*)").groups()
        assert said == "Tenants added: c; n from 2 to 3 for: a, b."
