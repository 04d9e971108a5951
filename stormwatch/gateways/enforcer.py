"""Keeps one gateway in step with the hub's policy, and reports to the hub how well that works."""

import json
import logging
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stormwatch.core.counts import Row
from stormwatch.core.keys import Service, clean_name
from stormwatch.core.policy import Mode, Policy
from stormwatch.core.retry_layers import encode_layers
from stormwatch.core.wire import MAX_SHORTFALLS, Sender, Shortfall
from stormwatch.gateways import abilities
from stormwatch.gateways.gateway import Gateway, GatewayError, SwitchStep, serves
from stormwatch.link.connection import HubAddress
from stormwatch.link.counts_exporter import CountsExporter
from stormwatch.link.policy_poller import PolicyPoller

logger = logging.getLogger("stormwatch.gateway")

_CHECK_SECONDS = 1.0
_FIRST_POLICY_SECONDS = 4.0
_REREAD_SECONDS = 300.0  # A mesh's config can be megabytes, so its retry settings are seldom read.
_AFTER_FAILURE_SECONDS = 10.0


class GatewayEnforcer:
    """The loop that applies each policy to one gateway, checks it every second, and sends the gateway's counts."""

    def __init__(self, gateway: Gateway, owner: Service, saved: Path) -> None:
        self._gateway = gateway
        self._owner = owner
        self._saved = saved
        self._lock = threading.Lock()
        self._policy = _load(saved)
        self._in_force: list[SwitchStep] | None = None
        self._layers, self._reread_at = "", 0.0
        self.sender = Sender.new("gateway", socket.gethostname(), owner, mode=Mode.ENFORCE, gateway=gateway.kind)

    def run(self, address: HubAddress, stop: threading.Event) -> None:
        """Enforce until `stop` is set. The switch then stays in force, so that a restart cannot release a storm."""
        poller = _GatewayPolicyPoller(address, lambda: self.sender, self.take)
        exporter = CountsExporter(address, lambda: self.sender, self._count, layers=self._read_layers)
        try:
            poller.wait_for_first_try(_FIRST_POLICY_SECONDS)
            while not stop.is_set():
                before = self.sender
                self.check(time.monotonic())
                if self.sender != before:
                    poller.announce()
                stop.wait(_CHECK_SECONDS)
        finally:
            poller.close()
            exporter.close(2)
        with self._lock:  # Taking the lock waits for any change to the gateway that is under way.
            self._policy = None
        if self._in_force:
            logger.warning("The switch stays in force at the gateway until this command runs again.")

    def take(self, policy: Policy) -> None:
        """Save and apply a policy from the hub. Raises GatewayError unless the gateway now holds it."""
        with self._lock:
            if self._policy is None or self._policy.version != policy.version:
                _save(self._saved, policy)
            self._policy = policy
        self.check(time.monotonic())
        if self.sender.trouble:
            raise GatewayError(self.sender.trouble)

    def check(self, now: float) -> None:
        """Make the gateway match the policy, and record any trouble or shortfalls in `sender`.

        Until a policy is known, whatever an earlier process applied is left alone.
        """
        with self._lock:
            if self._policy is None:
                return
            try:
                shortfalls, trouble = self._enforce(self._policy, now), ""
            except GatewayError as error:
                shortfalls, trouble, self._in_force = (), clean_name(" ".join(str(error).split())), None
                if trouble != self.sender.trouble:
                    logger.warning("%s", error)
            self.sender = replace(self.sender, trouble=trouble, shortfalls=shortfalls)

    def _enforce(self, policy: Policy, now: float) -> tuple[Shortfall, ...]:
        steps, shortfalls = [], []
        for rule in policy.rules:
            if serves(self._owner, rule.scope) and rule.released(now) < 1:
                known = abilities.shortfalls(self._gateway.kind, rule.scope, rule.level)
                shortfalls += [each._replace(switches=(rule.id,)) for each in known]
                if all(each.enforces for each in known):
                    # A gateway does not need a ramp's start time, and a shift in it must not look like a change.
                    steps.append(SwitchStep(replace(rule, ramp_at=0), rule.released(now)))
        shortfalls += self._gateway.enforce(steps)
        if steps != self._in_force:
            logger.info("In force: %s.", ", ".join(map(_describe, steps)) or "no switch")
        self._in_force = steps
        return _merged(shortfalls)

    def _read_layers(self) -> str:
        if (now := time.monotonic()) >= self._reread_at:
            self._reread_at = now + _AFTER_FAILURE_SECONDS
            with suppress(GatewayError):  # `check` reports a gateway that cannot be reached.
                self._layers, self._reread_at = encode_layers(self._gateway.call_sites()), now + _REREAD_SECONDS
        return self._layers

    def _count(self) -> list[Row]:
        try:
            return self._gateway.count(time.time())
        except GatewayError:  # `check` reports the error, and the hub must still get a heartbeat.
            return []


class _GatewayPolicyPoller(PolicyPoller):
    """A policy poller that acknowledges a policy only while the gateway really holds it.

    The hub takes the version in a poll as proof that it is applied, so a gateway in trouble polls with no version.
    """

    def _poll(self) -> float:
        if self._sender().trouble:
            self._version = ""
        try:
            return super()._poll()
        except GatewayError:
            known, self._version = not self._version, ""
            return _CHECK_SECONDS if known else 0


def _merged(shortfalls: Iterable[Shortfall]) -> tuple[Shortfall, ...]:
    """Join the shortfalls that have the same text.

    Those that enforce nothing come first, so the limit cuts them last.
    """
    switches: defaultdict[tuple[bool, str], dict[str, None]] = defaultdict(dict)
    for text, enforces, ids in shortfalls:
        switches[enforces, clean_name(text)] |= dict.fromkeys(ids)
    kept = sorted(switches.items())[:MAX_SHORTFALLS]
    return tuple(Shortfall(text, enforces, tuple(ids)) for (enforces, text), ids in kept)


def _describe(step: SwitchStep) -> str:
    lifted = f", {step.released:.0%} of calls may retry again" if step.released else ""
    return f"{step.rule.id} ({step.rule.level}{lifted})"


def _save(path: Path, policy: Policy) -> None:
    """Save the policy, so that a switch still expires if this process restarts while the hub is away."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".new")
        draft.write_text(json.dumps({"saved_at": time.time(), "policy": policy.to_document(time.monotonic())}))
        draft.replace(path)
    except OSError as error:
        logger.warning("The policy cannot be saved in %s: %s. See --data.", path.parent, error.strerror)


def _load(path: Path) -> Policy | None:
    """Return the saved policy, aged by the time since it was saved, or None if there is no usable one."""
    try:
        saved = json.loads(path.read_bytes())
        return Policy.from_document(saved["policy"], time.monotonic() - max(time.time() - saved["saved_at"], 0))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        logger.warning("The saved policy %s cannot be read, so the gateway waits for the hub: %s", path, error)
        return None
