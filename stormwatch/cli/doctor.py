"""`stormwatch doctor` checks the set-up, and says how to fix what is wrong."""

from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from stormwatch.cli.checks.result import CheckResult, CheckStatus
from stormwatch.cli.common import HubOption, JsonOption, hub_address, output, print_json
from stormwatch.cli.log_options import TIMEZONE_HELP, EncodingOption, FormatOption
from stormwatch.core.phrases import plural
from stormwatch.link.connection import DEFAULT_HUB

_PYTHON = "The app's Python or virtual environment. doctor runs it to import its client libraries. Default: this one."
_LOG = "Check this log's format, as well as the logs under [[tail]] in the config. You can repeat this option."
_CONFIG = "The TOML config file to check. Default: STORMWATCH_CONFIG."
_STYLES = {
    CheckStatus.OK: "green",
    CheckStatus.SKIPPED: "dim",
    CheckStatus.WARNING: "yellow",
    CheckStatus.FAILED: "bold red",
}
_INDENT = " " * 23


def doctor(
    python: Annotated[str | None, typer.Option(metavar="PATH", help=_PYTHON)] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help=_CONFIG)] = None,
    log: Annotated[list[str] | None, typer.Option(metavar="FILE", help=_LOG)] = None,
    format: FormatOption = None,
    encoding: EncodingOption = "utf-8",
    timezone: Annotated[str | None, typer.Option(metavar="ZONE", help=TIMEZONE_HELP)] = None,
    hub: HubOption = DEFAULT_HUB,
    as_json: JsonOption = False,
) -> None:
    """Check the set-up, and say how to fix each problem. This changes nothing. It exits with 2 if a check fails.

    Example: stormwatch doctor --python /srv/app/.venv --log access.log
    """
    from stormwatch.cli.checks.config import check_config
    from stormwatch.cli.checks.hub import check_hubs
    from stormwatch.cli.checks.log import check_logs
    from stormwatch.cli.checks.python import check_python
    from stormwatch.cli.checks.sampling import check_sampling
    from stormwatch.logs.config import TailConfig

    loaded, results = check_config(config)
    edges, hub_results = check_hubs(hub_address(hub))
    results += [*hub_results, *check_sampling(edges), *check_python(python)]
    if loaded and loaded.oidc:
        from stormwatch.cli.checks.oidc import check_oidc

        results += check_oidc(loaded.oidc, loaded.public_url)
    if loaded is None:
        results.append(CheckResult("log", CheckStatus.SKIPPED, "Logs cannot be checked until the config is valid."))
    else:
        given = [TailConfig(files=log, format=format, encoding=encoding, timezone=timezone)] if log else []
        results += check_logs([*given, *loaded.tail], loaded.logs)
    failed = any(result.status is CheckStatus.FAILED for result in results)
    if as_json:
        print_json({"schema": 1, "ok": not failed, "checks": [result._asdict() for result in results]})
    else:
        _print(results)
    raise typer.Exit(2 if failed else 0)


def _print(results: list[CheckResult]) -> None:
    for check, status, text, remedy in results:
        message = text + (f"\n-> {remedy}" if remedy else "")
        output.print(
            Text.assemble((f"{status:<9}", _STYLES[status]), f"{check:<14}", message.replace("\n", f"\n{_INDENT}"))
        )
    statuses = [result.status for result in results]
    failures, warnings = statuses.count(CheckStatus.FAILED), statuses.count(CheckStatus.WARNING)
    output.print(f"\n{plural(failures, 'failure')} and {plural(warnings, 'warning')}.")
