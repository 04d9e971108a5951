import pytest
from playwright.sync_api import expect

from tests.support.identity import real_provider
from tests.support.signing_in import paged_hub, phone, sign_in_and_flip

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::authlib.deprecate.AuthlibDeprecationWarning")]


def test_a_paged_person_signs_in_on_a_phone_and_can_flip_only_their_own_switch(browser, tmp_path):
    with paged_hub(tmp_path, lambda _: real_provider()) as (hub, link), phone(browser) as page:
        sign_in_and_flip(page, hub, link, lambda page: page.get_by_role("button", name="on-call").click())

        page.get_by_role("heading", name="Kill switch").click()
        page.get_by_text("Change what it covers").click()
        page.locator("[data-scope=service]").fill("*")
        expect(page.locator("#flip-refusal")).to_contain_text("Ask someone who can: the group platform")
        expect(page.locator("#flip-button")).to_be_hidden()

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("link", name="Use single sign-on")).to_be_visible()
        assert hub.get("/api/v1/sessions") == []
