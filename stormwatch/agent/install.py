"""Defines `install()`, which sets up the span processor, the guard and the link to the hub in one call."""

import os
import sys
from collections.abc import Callable
from enum import StrEnum
from typing import Literal, TypeVar

from opentelemetry.sdk.trace import TracerProvider

from stormwatch.agent.tracing.installed_guard import InstalledGuard
from stormwatch.agent.tracing.process_guard import process_guard
from stormwatch.agent.tracing.processor import StormwatchSpanProcessor
from stormwatch.agent.tracing.provider import when_provider_appears
from stormwatch.agent.tracing.reporter import EXIT_TIMEOUT, NO_NAMES, ignoring_faults, logger
from stormwatch.core.policy import Level, Mode
from stormwatch.guard.runtime.call_stack import set_app_package
from stormwatch.guard.runtime.limit_registry import limit_registry

# This is the wait for the last counts of an earlier `install()`. The app is starting, so it cannot wait long.
_REPLACE_TIMEOUT = 0.1
_Choice = TypeVar("_Choice", bound=StrEnum)


class _Installation:
    """Everything that one call of `install()` has set up. `current` is the one in force."""

    current: "_Installation | None" = None

    def __init__(self, processor: StormwatchSpanProcessor) -> None:
        self._processor = processor
        self._reporter = processor._reporter
        self._installed_guard: InstalledGuard | None = None
        self._stop_waiting: Callable[[], None] = lambda: None

    def start(self, mode: Mode, highest_level: Level) -> None:
        self._reporter.give_names(self._processor._names)
        self._stop_waiting = when_provider_appears(self._join)
        # The guard acquires the reporter too, so that it keeps counting if a provider shuts the processor down.
        self._installed_guard = InstalledGuard(self._reporter.acquire(self._reporter.address), mode, highest_level)
        self._installed_guard.guard.on_ended = self._reporter.layers.request_ended

    def stop(self, timeout: float) -> None:
        self._stop_waiting()
        if self._installed_guard is None:
            self._processor._stop(timeout)
        else:
            self._installed_guard.close()
            self._processor._stop(0)
            self._reporter.release(timeout)
        self._reporter.enforcer = None
        self._reporter.give_names(NO_NAMES)

    def _join(self, provider: TracerProvider) -> None:
        # A subclass's method is bypassed, because Phoenix's takes a new processor as a replacement for the app's
        # exporter.
        TracerProvider.add_span_processor(provider, self._processor)
        self._reporter.identify(provider.resource)


def install(
    *,
    mode: Literal["observe", "dry-run", "enforce"] | None = None,
    highest_level: Literal["tight", "no-retries", "shed"] | None = None,
    hub: str | None = None,
    token: str | None = None,
    service: str | None = None,
    environment: str | None = None,
    site: str | None = None,
) -> None:
    """Report this process's requests and retries to the hub, and obey its kill switch.

    Call it before or after setting up tracing and making clients. Calling it again replaces the earlier call.

    Args:
        mode: `enforce`, the default, obeys the switch. `dry-run` counts what it would refuse. `observe` only
            counts, and never fetches a switch. If `STORMWATCH_MODE` is set too, the milder of the two holds.
        highest_level: A stricter switch is applied at this level instead. If `STORMWATCH_HIGHEST_LEVEL` is set too,
            the milder of the two holds.
        hub, token, environment, site: By default from `STORMWATCH_HUB`, `STORMWATCH_TOKEN` and so on.
        service: By default from the tracer provider's resource, or else `OTEL_SERVICE_NAME`.

    Raises:
        ValueError: If the argument `mode` or `highest_level` is not one of its names.
    """
    chosen_mode = _mildest(Mode, "mode", mode)
    chosen_level = _mildest(Level, "highest_level", highest_level)
    set_app_package(sys._getframe(1))
    # The processor is made first, so that a reporter shared with an earlier call keeps running, and keeps its open
    # spans.
    processor = StormwatchSpanProcessor(hub=hub, token=token, service=service, environment=environment, site=site)
    _uninstall(_REPLACE_TIMEOUT)
    _Installation.current = _Installation(processor)
    _Installation.current.start(chosen_mode, chosen_level)


def uninstall() -> None:
    """Undo `install()`, sending the last counts. It also drops every `limit()`, and the patches that `retry` made."""
    _uninstall(EXIT_TIMEOUT)
    process_guard.replace(None)
    limit_registry.declare({})
    limit_registry.reset()


def install_observing() -> None:
    """The entry point that `opentelemetry-instrument` runs.

    It obeys switches only if `STORMWATCH_MODE` asks for that.
    """
    with ignoring_faults("loading under opentelemetry-instrument"):
        if _Installation.current is None:
            install(mode=None if _variable("mode") else "observe")
            if not _variable("mode"):
                # Nobody chose this mode, so it must not switch off the app's own limits.
                process_guard.current().limits.enforce = True


def _uninstall(timeout: float) -> None:
    installation, _Installation.current = _Installation.current, None
    if installation is not None:
        installation.stop(timeout)


def _variable(setting: str) -> str:
    return os.environ.get(f"STORMWATCH_{setting.upper()}", "").strip()


def _mildest(kind: type[_Choice], setting: str, argument: str | None) -> _Choice:
    """Choose the milder of an argument and its environment variable, since each of them is a ceiling."""
    choices = list(kind)  # The mildest comes first.
    names = ", ".join(choices)
    if argument is not None and argument not in choices:
        raise ValueError(f"{setting} must be one of {names}, not {argument!r}")
    ceiling = _variable(setting).lower().replace("_", "-")
    if ceiling and ceiling not in choices:
        message = "stormwatch: STORMWATCH_%s must be one of %s, not %r. Using %s."
        logger.warning(message, setting.upper(), names, ceiling, choices[0])
        return choices[0]
    return next((choice for choice in choices if choice in (argument, ceiling)), choices[-1])
