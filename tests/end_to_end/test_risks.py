"""On a calm day, the hub must give the worst cases that a real outage then produces at the provider."""

from collections import Counter

import pytest

from tests.end_to_end.fleet import SERVICES, running_fleet
from tests.end_to_end.provider import Provider
from tests.end_to_end.test_four_apps import check_ready, until
from tests.support.upstream import running_upstream

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_the_worst_cases_are_known_before_anything_fails(real_hub, tmp_path):
    hub, provider = real_hub().start(), Provider()
    with running_upstream(provider) as server, running_fleet(tmp_path, hub.url, server.url) as fleet:
        until(check_ready, fleet)
        risks = until(check_all_are_read, hub)
        assert provider.record().requests_per_call == {1}
        assert [(each["service"], each["text"]) for each in risks] == [
            ("chat", "tenacity 3 × OpenAI SDK 3 = 9"),
            ("worker", "loop 2 × OpenAI SDK 3 = 6"),
            ("summaries", "OpenAI SDK 3 + LiteLLM 2 = 5"),
            ("research", "LangGraph RetryPolicy 3"),
        ]
        assert all(each["switch"]["reaches"] for each in risks)

        failed = []
        server.script = lambda request: failed.append(request) or 503
        for service in ("chat", "research", "summaries"):
            fleet.ask(service, "Is the provider down?")
        until(check_each_has_given_up, fleet)

        calls = Counter((each.headers["authorization"], each.json["messages"][0]["content"]) for each in list(failed))
        most = {name: max(count for (key, _), count in calls.items() if key == f"Bearer {name}") for name in SERVICES}
        assert most == {each["service"]: each["worst_case"] for each in risks}


def check_all_are_read(hub):
    risks = hub.ask("/api/v1/risks")
    assert [each["origin"] for each in risks] == ["configured"] * len(SERVICES)
    return risks


def check_each_has_given_up(fleet):
    assert [service for service in SERVICES if set(fleet.replies(service)) == {"hello"}] == []
