"""Checks that each hub answers, what the token may do there, and that this machine's clock agrees with the hub's."""

import os
import ssl
import time
from contextlib import closing
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from stormwatch.cli.checks.result import Check, CheckResult, CheckStatus
from stormwatch.core.access_scope import AccessScope
from stormwatch.core.page_delivery import FAILING_RECEIVER_REMEDY, failing_receiver_sentence
from stormwatch.core.switch_phrases import duration
from stormwatch.core.wire import POLICY_PATH
from stormwatch.hub.auth.roles import EXPIRY_NOTICE
from stormwatch.link.connection import HubAddress, HubConnection, HubError

_TIMEOUT = 5
_CLOCK_TOLERANCE = 5  # The Date header has whole seconds only, and the hub updates it once a second.
_MAKE_ONE = "Ask an operator to run `stormwatch token create NAME --role agent`, and put it in STORMWATCH_TOKEN."
_hub, _token, _clock, _paging = Check("hub"), Check("token"), Check("clock"), Check("paging")


def check_hubs(address: HubAddress) -> tuple[list[Any], list[CheckResult]]:
    """Return the edges that the hubs have seen, if the token may read them, and the results of the checks."""
    edges: list[Any] = []
    results: list[CheckResult] = []
    for hub in address.each():
        # Agents use this same client, so what works here also works for them.
        with closing(HubConnection(hub, _TIMEOUT)) as connection:
            results.append(_check_health(hub))
            if results[-1].status is CheckStatus.OK:
                status: dict[str, Any] = {}
                results += [_check_token(connection, bool(address.token), status), _check_clock(hub)]
                results += _check_receivers(status["receivers"]) if "receivers" in status else []
                edges += status.get("edges", [])
            else:
                results += [
                    check.skipped("This cannot be checked until the hub answers.") for check in (_token, _clock)
                ]
    return edges, results


def _check_health(hub: HubAddress) -> CheckResult:
    url = hub.url
    try:
        with closing(HubConnection(HubAddress(hub.given), _TIMEOUT)) as connection:
            reply = connection.request("GET", "/healthz")
            if isinstance(reply, dict) and reply.get("status") == "degraded":
                raise HubError(str(reply.get("trouble")), 503)
            if reply != {"status": "ok"}:
                raise HubError(f"{url} does not answer like a stormwatch hub.", 200)
    except HubError as error:
        if isinstance(error.__cause__, ssl.SSLCertVerificationError):
            remedy = "Use the host name that is on the hub's certificate. For a private CA, set SSL_CERT_FILE."
        elif error.status is None:
            remedy = "Start one with `stormwatch serve`, or set STORMWATCH_HUB. Check the port, and http or https."
        elif error.status >= 500:
            remedy = "Read the log of the hub, and of any proxy in front of it."
        else:
            remedy = "Set STORMWATCH_HUB to the hub's own address. For a proxy's login, add user:password@."
        return _hub.failed(str(error), remedy)
    return _hub.ok(f"The hub at {url} is up.")


def _check_token(connection: HubConnection, has_token: bool, seen: dict[str, Any]) -> CheckResult:
    """Ask the hub what the token may do. The hub's status is added to `seen`, if the token may read it."""
    try:
        connection.request("GET", POLICY_PATH)  # Every role may read this, at a hub of any version.
        seen |= _get_unless(403, connection, "/api/v1/status") or {}
        caller = _get_unless(404, connection, "/api/v1/whoami")
    except HubError as error:
        text = "There is no token, and this hub needs one." if error.status == 401 and not has_token else str(error)
        return _token.failed(text, _MAKE_ONE)
    if not has_token:
        text = "There is no token. This machine does not need one to send counts or to read."
        return _token.ok(text, "To turn on a switch, you need an operator's token.")
    if caller is None:
        return _token.ok("The hub accepts the token, but is too old to say what its role is.")
    text, remedy = _role(caller["permissions"])
    [scope] = (AccessScope(tuple(each["environments"]), tuple(each["services"])) for each in caller["scopes"])
    text += "" if scope.is_unlimited else f" It is only for {scope}."
    if expiry := caller["expires_at"]:
        text += f" It expires at {expiry}."
        if datetime.fromisoformat(expiry).timestamp() - time.time() < EXPIRY_NOTICE:
            return _token.warning(text, "Replace it before then, with one from `stormwatch token create`.")
    return _token.ok(text, remedy)


def _get_unless(status: int, connection: HubConnection, path: str) -> Any:
    """The hub's reply, or None if it answers with this status."""
    try:
        return connection.request("GET", path)
    except HubError as error:
        if error.status != status:
            raise
        return None


def _role(permissions: list[str]) -> tuple[str, str]:
    """A sentence on the role that has these permissions, and advice on its use."""
    if "read" not in permissions:
        return "The token's role is agent: it sends counts and obeys switches.", ""
    if "operate" not in permissions:
        text = "The token's role is viewer: it reads, but cannot send counts or flip a switch."
        return text, f"An app, tailer or gateway needs an agent's token. {_MAKE_ONE}"
    if os.environ.get("STORMWATCH_TOKEN", "").strip():
        ability = "do everything" if "manage" in permissions else "flip switches"
        advice = "Give apps an agent's token instead, which cannot flip a switch."
        return f"The token's role is operator: it can {ability}.", advice
    return "Commands use the operator's token from this user's own hub. Apps do not.", ""


def _check_receivers(receivers: list[dict[str, Any]]) -> list[CheckResult]:
    if not receivers:
        text = "The hub has no receivers, so it pages nobody itself."
        return [_paging.ok(text, "Add [[receivers]] to its config, unless Prometheus pages from our alert rules.")]
    return [
        _paging.failed(failing_receiver_sentence(each["name"], each["error"]), FAILING_RECEIVER_REMEDY)
        if each["error"]
        else _paging.ok(
            f"The receiver {each['name']} is not known to be failing.", "`stormwatch notify test` tries it."
        )
        for each in receivers
    ]


def _check_clock(hub: HubAddress) -> CheckResult:
    login = HubAddress(hub.given).headers()
    try:
        with httpx.Client(trust_env=False, verify=ssl.create_default_context(), timeout=_TIMEOUT) as client:
            asked = time.time()
            theirs = parsedate_to_datetime(client.get(f"{hub.url}/healthz", headers=login).headers["date"]).timestamp()
            answered = time.time()
    except (httpx.HTTPError, httpx.InvalidURL, KeyError, ValueError):
        return _clock.skipped("The hub did not give its time in a Date header.")
    ahead = min(max(theirs, asked), answered) - theirs  # This is the smallest difference that the reply's delay allows.
    if abs(ahead) < _CLOCK_TOLERANCE:
        return _clock.ok(f"This machine's clock is within {_CLOCK_TOLERANCE} s of the hub's.")
    text = f"This machine's clock is {duration(abs(ahead))} {'ahead of' if ahead > 0 else 'behind'} the hub's."
    remedy = "Run NTP on both. The hub corrects the times of counts, but they will not match this machine's logs."
    return _clock.warning(text, remedy)
