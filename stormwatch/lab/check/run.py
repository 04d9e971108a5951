"""Runs one check from start to end, and gives its result."""

import asyncio
import threading
import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from enum import StrEnum

from stormwatch.lab.check.command import CheckedCommand
from stormwatch.lab.check.faults import Fault
from stormwatch.lab.check.provider import FailingProvider, ReceivedAttempt, wait_for_pending_requests

_POLL_SECONDS = 0.02
_TIMER_ERROR = 0.05  # A client's timer may fire this many seconds early.
_BACKGROUND_SECONDS = 5  # How long to listen, beyond Retry-After, for a process that outlives the command.


class CheckEnding(StrEnum):
    """How a check ended."""

    WITHIN_LIMIT = "within_limit"
    OVER_LIMIT = "over_limit"
    NO_REQUEST = "no_request"
    UNFINISHED = "unfinished"


@dataclass(frozen=True)
class CheckSettings:
    """What the user asked `check` to do."""

    command: Sequence[str]
    max_attempts: int
    fault: Fault
    retry_after: int
    timeout: float  # The longest time for which the command may be silent, in seconds.


@dataclass(frozen=True)
class AttemptReport:
    """What the provider received from the command."""

    settings: CheckSettings
    ending: CheckEnding
    attempts: list[ReceivedAttempt]
    exit_status: int | None  # The command's, or None if it had to be ended.

    @property
    def early_retries(self) -> int | None:
        """How many retries came sooner than Retry-After allowed, or None if it was not put to the test."""
        waits = [attempt.waited for attempt in self.attempts if attempt.waited is not None]
        if not (waits and self.settings.fault.sends_retry_after):
            return None
        return sum(wait < self.settings.retry_after - _TIMER_ERROR for wait in waits)

    @property
    def has_stacked_layers(self) -> bool:
        """Whether a client numbered its retries and then began again, as it does inside another retry loop."""
        retried: set[str] = set()
        for attempt in self.attempts:
            if attempt.declared_retry:
                retried.add(attempt.request)
            elif attempt.request in retried:
                return True
        return False


async def run_check(settings: CheckSettings, stop: threading.Event) -> AttemptReport:
    provider = FailingProvider(settings.fault, settings.retry_after, settings.max_attempts)
    async with provider.serving() as url:
        command = CheckedCommand(settings.command, url)
        try:
            while not _is_over(settings, provider, command) and not stop.is_set():
                await asyncio.sleep(_POLL_SECONDS)
            finished = command.exit_status is not None and not stop.is_set()
            await wait_for_pending_requests(url)
            if provider.is_over_limit:
                ending = CheckEnding.OVER_LIMIT
            elif provider.attempts:
                ending = CheckEnding.WITHIN_LIMIT if finished else CheckEnding.UNFINISHED
            else:
                ending = CheckEnding.NO_REQUEST
            return AttemptReport(settings, ending, deepcopy(provider.attempts), command.exit_status)
        finally:
            command.end()


def _is_over(settings: CheckSettings, provider: FailingProvider, command: CheckedCommand) -> bool:
    silence = time.monotonic() - provider.last_heard_at
    if provider.is_over_limit or silence > settings.timeout:
        return True
    has_exited = command.exit_status is not None
    return has_exited and (silence > settings.retry_after + _BACKGROUND_SECONDS or not command.processes())
