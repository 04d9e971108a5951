"""Someone who is paged follows the link on a phone, signs in through an identity provider, and flips the switch."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch
from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.support import paging
from tests.support.browser import PHONE, open_page, overflows, served
from tests.support.identity import oidc_config
from tests.support.upstream import running_upstream

PREFIX = "/tools/stormwatch"


class PrefixProxy:
    """A reverse proxy that strips a prefix. It can listen before there is a hub, which needs to know its address."""

    hub = None

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            stripped = {"path": scope["path"].removeprefix(PREFIX)}
            stripped["raw_path"] = scope["raw_path"].removeprefix(PREFIX.encode())
            await self.hub.app(scope | stripped, receive, send)


@contextmanager
def paged_hub(folder, provider):
    """A hub that has paged, and the page's link. `provider` takes the hub's address, and yields the issuer's."""
    proxy = PrefixProxy()
    with (
        running_upstream() as pager,
        paging.paging_hub(folder, paging.receiver("webhook", pager)) as hub,
        served(proxy) as address,
        provider(address + PREFIX) as issuer,
        patch("stormwatch.hub.auth.oidc.provider.TIMEOUT", 300),  # A busy machine must not pass for a slow provider.
    ):
        own = {"oidc": oidc_config(issuer).oidc, "public_url": address + PREFIX}
        hub.settings = replace(hub.settings, config=hub.settings.config.model_copy(update=own))
        hub.restart()
        with ThreadPoolExecutor(1) as thread:  # The pager needs an event loop, and Playwright has this thread's.
            thread.submit(hub.run, 20, paging.STORM).result()
        proxy.hub = hub
        yield hub, pager.received[0].json["data"]["url"]


@contextmanager
def phone(browser):
    """A page that reaches only loopback. The providers' own pages ask other sites for styles."""
    page = open_page(browser, **PHONE)
    page.set_default_timeout(120_000)
    page.context.route(lambda url: urlsplit(url).hostname != "127.0.0.1", lambda route: route.abort())
    try:
        yield page
    finally:
        page.context.close()


def sign_in_and_flip(page, hub, link, at_the_provider):
    page.goto(link)
    assert not overflows(page)
    page.get_by_role("link", name="Use single sign-on").click()
    at_the_provider(page)
    page.wait_for_url(link)

    expect(page.locator("#preview")).to_contain_text("of load")
    page.get_by_role("button", name="Stop retries…").click()
    page.get_by_role("button", name="Turn it on").click()

    expect(page.locator("[data-switch]")).to_contain_text("Turned on by on-call@example.com (SSO)")
    assert not overflows(page)
    assert [switch["scope"]["service"] for switch in hub.get("/api/v1/policy")["switches"]] == ["chat"]
    assert [cookie["path"] for cookie in page.context.cookies() if "stormwatch" in cookie["name"]] == [PREFIX]
