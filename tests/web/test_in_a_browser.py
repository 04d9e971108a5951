"""The pages in Chromium, over a hub whose clock and counts the test controls."""

import json

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support import traces
from tests.support.browser import PHONE, open_page, overflows, serious_findings, served, settled
from tests.support.clocked_hub import CHAT, OPERATOR_TOKEN, traffic

pytestmark = pytest.mark.slow

STORM = traffic(retries=40, http_429=40)
MARKUP = "<img src=x onerror=alert(1)>'\"</script><a href='//x'>"
PREFIX = "/tools/stormwatch"


@pytest.fixture
def url(hub):
    """Under a prefix that a proxy strips, as the hub is often served."""

    async def behind_proxy(scope, receive, send):
        stripped = {"path": scope["path"].removeprefix(PREFIX), "root_path": ""}
        await hub.app(scope | stripped | {"raw_path": scope["raw_path"].removeprefix(PREFIX.encode())}, receive, send)

    with served(Starlette(routes=[Mount(PREFIX, behind_proxy)])) as address:
        yield address + PREFIX


@pytest.fixture
def signed_in(browser, url):
    pages = []

    def open_signed_in(path, **options):
        page = open_page(browser, **options)
        pages.append(page)
        page.goto(f"{url}/sign-in?next={PREFIX}{path}#token={OPERATOR_TOKEN}")
        page.wait_for_url(url + path)
        return page

    yield open_signed_in
    for page in pages:
        page.context.close()


def start_storm(hub, *traffics):
    hub.run(20, *traffics or [STORM])
    return f"/storms/{hub.get('/api/v1/storms')[0]['id']}"


@pytest.mark.parametrize("options", [{}, PHONE | {"color_scheme": "dark"}], ids=["wide and light", "narrow and dark"])
def test_every_page_is_accessible_fits_and_keeps_names_as_text(hub, url, signed_in, options):
    edge = CHAT._replace(service=MARKUP, model=MARKUP, target="a" * 200)
    storm = start_storm(hub, traffic(edge, retries=40, http_429=40))
    hub.flip(reason=MARKUP, scope={"service": MARKUP})
    page = signed_in("/", **options)

    for path in ("/", storm, "/risks", "/history", "/sources", "/sign-in", "/runbooks/StormwatchClientLoop"):
        page.goto(url + path)
        if path in ("/", storm):
            page.wait_for_selector(".main-svg")
        if path in ("/", storm, "/history"):
            expect(page.locator("main")).to_contain_text(MARKUP)
        assert (path, serious_findings(page), overflows(page), page.locator("main img").count()) == (path, [], False, 0)
    assert page.errors == []


def test_an_update_keeps_zoom_focus_and_a_half_filled_form(hub, signed_in):
    page = signed_in(start_storm(hub))
    page.wait_for_selector("#story .main-svg")
    box = page.locator("#story").bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 120)
    page.mouse.down()
    page.mouse.move(box["x"] + 500, box["y"] + 120, steps=4)
    page.mouse.up()
    zoom = "document.getElementById('story').layout.xaxis.range"
    zoomed = page.evaluate(zoom)
    assert "2026-09-21 14:13:20" < zoomed[0] < zoomed[1] < "2026-09-21 14:13:40"
    page.get_by_label("Reason").fill("half a sen")

    hub.flip("tight")
    hub.run(20, traffic(retries=100))

    expect(page.locator("h1")).to_contain_text("6.0×")
    expect(page.locator("#preview")).to_contain_text("already has tight on here")
    expect(page.get_by_label("Reason")).to_be_focused()
    expect(page.get_by_label("Reason")).to_have_value("half a sen")
    assert page.evaluate(zoom) == zoomed


def test_the_keyboard_alone_flips_one_switch_however_often_it_is_pressed(hub, signed_in):
    page = signed_in(start_storm(hub))
    while page.evaluate("document.activeElement.id") != "flip-button":
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("Removes 67% of load")
    assert serious_findings(page) == []

    page.keyboard.press("Enter")
    page.keyboard.press("Enter")

    expect(page.locator("[data-switch]")).to_be_focused()
    [switch] = hub.get("/api/v1/switches")
    assert (switch["level"], switch["scope"]) == ("no-retries", CHAT._asdict() | {"route": "*", "client": "*"})


@pytest.mark.parametrize("word", ["shed", "fleet"])
def test_the_riskiest_switches_ask_for_more(hub, signed_in, word):
    page = signed_in(start_storm(hub))
    if word == "shed":
        page.get_by_label("Shed load").check()
    else:
        page.click("#scope summary")
        for part in ("service", "target", "model"):
            page.fill(f"[data-scope={part}]", "*")
    page.click("#flip-button")
    expect(page.locator("#confirm-word")).to_be_focused()
    expect(page.locator("#confirm-button")).to_be_disabled()

    page.keyboard.type(word)
    page.click("#confirm-button")

    expect(page.locator("[data-switch]")).to_contain_text(
        "shed 30%" if word == "shed" else "It applies to environment prod."
    )


@pytest.mark.parametrize("drawn_for", [None, 1000], ids=["not drawn yet", "just drawn"])
def test_a_second_operator_is_told_of_the_firsts_change(hub, signed_in, drawn_for):
    page, switch = extended_by_another(hub, signed_in, drawn_for)

    page.get_by_role("button", name="Undo now").press("Enter")  # A click could be refused because the button moved.

    expect(page.locator("#refusal")).to_contain_text("was changed while you were looking")
    assert hub.switch(switch)["state"] == "on"

    settled(page)
    page.get_by_role("button", name="Undo now").click()
    expect(page.locator("[data-switch]")).to_have_count(0)


def test_a_change_that_has_had_time_to_be_read_stops_no_click(hub, signed_in):
    page, switch = extended_by_another(hub, signed_in, drawn_for=2001)

    page.get_by_role("button", name="Undo now").click()

    expect(page.locator("[data-switch]")).to_have_count(0)
    assert hub.switch(switch)["state"] == "ended"


def extended_by_another(hub, signed_in, drawn_for):
    """The page's clock stands still, so it refreshes only when told to."""
    storm = start_storm(hub)
    switch = hub.flip()
    page = signed_in("/")
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.goto(page.url.rstrip("/") + storm)
    hub.post(f"/api/v1/switches/{switch['id']}/extend")
    if drawn_for is not None:
        page.evaluate("refresh()")
        expect(page.locator("[data-switch]")).to_contain_text("2 h more")
        page.clock.run_for(drawn_for)
    return page, switch


def test_a_lost_connection_is_plain_and_a_search_is_in_the_address(hub, url, signed_in):
    hub.run(5, traffic(), traffic(CHAT._replace(service="billing")))
    page = signed_in("/")
    page.get_by_label("Search outbound calls").fill("billing")
    expect(page.locator("#edges tbody tr")).to_have_count(1)
    assert page.url == f"{url}/?q=billing"

    page.context.set_offline(True)
    expect(page.locator("#lost")).to_be_visible()
    page.context.set_offline(False)
    expect(page.locator("#lost")).to_be_hidden()


def test_signing_in_never_leaves_for_another_site(browser, url):
    page = open_page(browser)

    page.goto(f"{url}/sign-in?next=//127.0.0.1:1/#token={OPERATOR_TOKEN}")

    page.wait_for_url(f"{url}/")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("link", name="Sign in")).to_be_visible()
    page.context.close()


def test_the_report_is_one_file_that_draws_with_no_network(browser, stormwatch_command, tmp_path):
    spans = traces.storm(1_790_000_000, 30, failures=0) + traces.storm(1_790_000_030, 30)
    (tmp_path / "traces.json").write_text(json.dumps(traces.as_otlp(spans)).replace('"chat"', json.dumps(MARKUP)))
    assert stormwatch_command("analyze", tmp_path / "traces.json", "--html", tmp_path / "report.html").status == 0
    page = open_page(browser, offline=True)

    page.goto((tmp_path / "report.html").as_uri())

    expect(page.locator("h1")).to_have_text("1 retry storm.")
    expect(page.locator("h2 .edge").first).to_contain_text(MARKUP)
    expect(page.locator("#story-1")).to_contain_text("critical")
    assert (page.errors, serious_findings(page)) == ([], [])
    page.context.close()
