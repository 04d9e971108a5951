"""`stormwatch check` fails a pull request whose code retries too often."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from stormwatch.cli.common import JsonOption, output, parse_duration, print_json, stop_on_signal
from stormwatch.core.phrases import plural
from stormwatch.lab.check.faults import Fault

if TYPE_CHECKING:
    from stormwatch.lab.check.run import AttemptReport

_COMMAND = "A command that makes one call. Put -- before it."
_MAX_ATTEMPTS = "The most requests that the call may send, including the first."
_FAULT = "How each request fails. `timeout` never answers, and `stream` breaks off after its 200."
_RETRY_AFTER = "The wait that each 429 or 503 asks for."
_TIMEOUT = "Give up if the command neither sends a request nor exits for this long."
_EXIT_STATUS = {"within_limit": 0, "over_limit": 1, "no_request": 2, "unfinished": 2}


def check(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help=_COMMAND)],
    max_attempts: Annotated[int, typer.Option(metavar="N", min=1, help=_MAX_ATTEMPTS)],
    fault: Annotated[Fault, typer.Option(help=_FAULT)] = Fault.THROTTLED,
    retry_after: Annotated[int, typer.Option(metavar="SECONDS", min=0, help=_RETRY_AFTER)] = 1,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help=_TIMEOUT)] = "2m",
    as_json: JsonOption = False,
) -> None:
    """Run a command against a provider that always fails, and count its attempts. This needs no hub.

    The command gets the provider's address in OPENAI_BASE_URL, ANTHROPIC_BASE_URL and STORMWATCH_CHECK_URL. The exit
    status is 0 within the limit, 1 over it, and 2 if no request came or the command did not finish.

    Example: stormwatch check --max-attempts 3 -- python ask.py
    """
    import asyncio

    from stormwatch.lab.check.run import CheckSettings, run_check

    settings = CheckSettings(command, max_attempts, fault, retry_after, parse_duration(timeout))
    report = asyncio.run(run_check(settings, stop_on_signal()))
    if as_json:
        print_json(_document(report))
    else:
        output.print("\n".join([*_table(report), *_remarks(report), _verdict(report)]))
    raise typer.Exit(_EXIT_STATUS[report.ending])


def _document(report: "AttemptReport") -> dict[str, Any]:
    return {
        "schema": 1,
        "result": report.ending,
        "fault": report.settings.fault,
        "max_attempts": report.settings.max_attempts,
        "attempts": len(report.attempts),
        "requests": [attempt.request for attempt in report.attempts],
        "waits": [round(attempt.waited, 3) for attempt in report.attempts if attempt.waited is not None],
        "retry_after_obeyed": None if report.early_retries is None else not report.early_retries,
        "command_exit_status": report.exit_status,
    }


def _table(report: "AttemptReport") -> list[str]:
    rows = [
        f"{number:>7}  {'' if attempt.waited is None else f'{attempt.waited:.2f} s':>11}  {attempt.request}"
        for number, attempt in enumerate(report.attempts, 1)
    ]
    return ["Attempt  Wait before  Request", *rows, ""] if rows else []


def _remarks(report: "AttemptReport") -> list[str]:
    remarks, asked = [], f"{report.settings.retry_after} s"
    if report.early_retries:
        early = plural(report.early_retries, "attempt")
        remarks.append(f"Retry-After was not obeyed: it asked for {asked}, and {early} came sooner.")
    elif report.early_retries == 0:
        remarks.append(f"Retry-After was obeyed: it asked for {asked}, and no wait was shorter.")
    if report.has_stacked_layers:
        remarks.append("The SDK finished its retries and was called again, so a second retry loop is around it.")
    return remarks


def _verdict(report: "AttemptReport") -> str:
    settings, made = report.settings, plural(len(report.attempts), "attempt")
    if report.ending == "within_limit":
        return f"Passed: the command made {made}, and the limit is {settings.max_attempts}."
    if report.ending == "over_limit":
        return f"Failed: the command made {made}, and the limit is {settings.max_attempts}. The check stopped there."
    if report.ending == "no_request":
        ended = "was ended" if report.exit_status is None else f"exited with the status {report.exit_status}"
        return (
            f"Not checked: the command {ended} before any request came. It must take its base URL from "
            "OPENAI_BASE_URL, ANTHROPIC_BASE_URL or STORMWATCH_CHECK_URL. If it is slow to start, raise --timeout."
        )
    if report.attempts[-1].ended_at is None:
        remedy = "Give the client a timeout, or raise --timeout above the one that it has."
        return f"Not checked: the command was still waiting for an answer to attempt {len(report.attempts)}. {remedy}"
    return f"Not checked: the command was still running after {made}. If it waits long to retry, raise --timeout."
