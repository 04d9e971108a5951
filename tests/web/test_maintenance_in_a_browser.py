"""Acknowledging, silencing and scheduling a switch in Chromium, by someone who is not in UTC."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, open_page, overflows, serious_findings, served
from tests.support.clocked_hub import OPERATOR_TOKEN, traffic

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page(browser, hub):
    with served(hub.app) as url:
        page = open_page(browser, **PHONE, base_url=url, timezone_id="Asia/Tokyo", locale="en-GB")
        page.route("**/plotly.js*", lambda route: route.fulfill(content_type="text/javascript"))  # It is slow to load.
        page.goto(f"/sign-in?next=/maintenance#token={OPERATOR_TOKEN}")
        page.wait_for_url("/maintenance")
        yield page
        page.context.close()


def test_maintenance_is_planned_on_an_empty_hub(hub, page):
    silence, flip = page.locator("#silence-form"), page.locator("#flip-form")
    for form in (silence, flip):
        form.locator("[name=reason]").fill(MARKUP)
        form.get_by_label("Starts at (UTC)").fill("2026-09-21T22:00")
        expect(form).to_contain_text("22 Sept 2026, 07:00")
    silence.get_by_role("button").click()
    expect(silence).to_contain_text("This silences every service")
    silence.get_by_label("Service").fill("chat")
    silence.get_by_role("button").click()
    expect(page.locator(".card.silence")).to_contain_text("Planned silence")
    flip.get_by_label("Service").fill("chat")
    page.click("#flip-button")
    expect(page.locator("#confirm-title")).to_contain_text("from 2026-09-21 22:00 UTC")
    page.get_by_role("button", name="Schedule it").click()
    expect(page.locator(".card.switch")).to_contain_text("Not on yet")

    made = [*hub.get("/api/v1/silences"), *hub.get("/api/v1/switches")]
    assert [(each["starts_at"], each["scope"]["service"]) for each in made] == [("2026-09-21T22:00:00Z", "chat")] * 2
    assert (serious_findings(page), overflows(page), page.locator("main img").count()) == ([], False, 0)

    page.get_by_role("button", name="Cancel it").press("Enter")
    page.get_by_role("button", name="Cancel the silence").press("Enter")
    expect(page.locator(".card.silence, .card.switch")).to_have_count(0)
    assert page.errors == []


def test_a_storm_is_acknowledged_and_silenced_from_its_page(hub, page):
    hub.run(12, traffic(retries=40))
    [storm] = hub.get("/api/v1/storms")
    page.goto(f"/storms/{storm['id']}")

    page.get_by_label("Note for the others").fill(MARKUP)
    page.get_by_role("button", name="Acknowledge").press("Enter")
    expect(page.locator("#state")).to_contain_text(f"UTC: {MARKUP}")
    page.locator("#silence summary").press("Enter")
    page.get_by_label("Why it is silenced").fill("Known")
    page.get_by_label("Why it is silenced").press("Enter")

    expect(page.locator("#state.critical")).to_contain_text("silenced its pages until")
    assert hub.get("/api/v1/silences")[0]["storms"] == [storm["id"]]
    assert page.errors == []
