"""Single sign-on through npm's oidc-provider, which is OpenID Certified and gives groups only at UserInfo."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from stormwatch.cli.checks.oidc import check_oidc
from tests.languages.builds import built
from tests.support.browser import running_browser
from tests.support.identity import CLIENT, ON_CALL, oidc_config
from tests.support.signing_in import paged_hub, phone, sign_in_and_flip

pytestmark = [pytest.mark.slower, pytest.mark.timeout(1800)]


@contextmanager
def certified_provider(hub_url):
    settings = json.dumps({"client": CLIENT | {"redirect_uris": [f"{hub_url}/oidc/callback"]}, "claims": ON_CALL})
    with subprocess.Popen(
        ["node", "provider.js", settings], cwd=built("oidc"), stdout=subprocess.PIPE, text=True
    ) as node:
        try:
            yield next(line.split()[1] for line in node.stdout if line.startswith("issuer "))
        finally:
            node.kill()


def log_in(page):
    page.locator("[name=login]").fill("on-call")
    page.locator("[name=password]").fill("dummy-password")
    page.get_by_role("button", name="Sign-in").click()
    page.get_by_role("button", name="Continue").click()


def test_a_paged_person_signs_in_on_a_phone_and_flips_the_switch(tmp_path):
    with paged_hub(tmp_path, certified_provider) as (hub, link), running_browser() as browser, phone(browser) as page:
        sign_in_and_flip(page, hub, link, log_in)


@pytest.mark.parametrize(("secret", "status"), [(CLIENT["client_secret"], "ok"), ("wrong", "failed")])
def test_doctor_tells_a_right_secret_from_a_wrong_one(secret, status):
    with certified_provider("https://hub.example") as issuer:
        config = oidc_config(issuer, client_secret=secret)

        assert [result.status for result in check_oidc(config.oidc, config.public_url)] == [status]
