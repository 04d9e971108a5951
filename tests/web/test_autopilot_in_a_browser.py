"""The autopilot's card and its button, in Chromium."""

import pytest
from playwright.sync_api import expect

from stormwatch.hub.autopilot.config import AutopilotConfig, AutopilotMode
from stormwatch.hub.config.file import Config
from tests.support.autopilot import collapsed, until_held
from tests.support.browser import PHONE, open_page, overflows, serious_findings, served
from tests.support.clocked_hub import OPERATOR_TOKEN, clocked_hub

pytestmark = pytest.mark.slow


def test_one_button_on_a_storms_page_pauses_it_and_another_resumes_it(browser, tmp_path):
    config = Config(autopilot=AutopilotConfig(mode=AutopilotMode.ACT))
    with clocked_hub(tmp_path, config=config) as hub, served(hub.app) as url:
        until_held(hub, collapsed(hub))
        path, page = f"/storms/{hub.get('/api/v1/storms')[0]['id']}", open_page(browser, **PHONE)
        page.goto(f"{url}/sign-in?next={path}#token={OPERATOR_TOKEN}")
        expect(page.locator("#autopilot")).to_contain_text("The cut helps")

        page.click("#autopilot-pause")
        expect(page.locator("#autopilot")).to_contain_text("paused it")
        assert hub.get("/api/v1/autopilot")["paused"]
        assert (serious_findings(page), overflows(page)) == ([], False)

        page.click("#autopilot-resume")
        expect(page.locator("#autopilot-pause")).to_be_visible()
        assert (hub.get("/api/v1/autopilot")["paused"], page.errors) == (None, [])
        page.context.close()
