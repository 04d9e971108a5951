"""`stormwatch analyze` looks for retry storms in recorded logs and traces."""

import atexit
import gc
from pathlib import Path
from typing import Annotated

import typer

from stormwatch.cli.common import JsonOption, print_json
from stormwatch.cli.log_options import TIMEZONE_HELP, ConfigOption, EncodingOption, FormatOption, logs_config, tuning
from stormwatch.cli.verdict import print_verdict


def analyze(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Log or trace files. Use - for standard input.")
    ],
    format: FormatOption = None,
    service: Annotated[str | None, typer.Option(help="Name the logs' service, or pick one from the traces.")] = None,
    encoding: EncodingOption = "utf-8",
    timezone: Annotated[str | None, typer.Option(metavar="ZONE", help=f"{TIMEZONE_HELP} Default: UTC.")] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
    html: Annotated[Path | None, typer.Option(metavar="OUT", help="Also write a report with charts here.")] = None,
    fail_on_storm: Annotated[bool, typer.Option("--fail-on-storm", help="Exit 1 if a storm is critical.")] = False,
) -> None:
    """Look for retry storms in log or trace files. Traces may be OTLP/JSON, Jaeger or Tempo, compressed or not.

    Example: stormwatch analyze access.log error.log
    """
    # Modules and counts are many small objects with few cycles. Collecting often, or at exit, would only waste time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from stormwatch.cli.analysis import Analysis
    from stormwatch.cli.html_report import report_with_charts
    from stormwatch.detect.replay import Replay
    from stormwatch.logs.config import ReadOptions

    reading = ReadOptions(format=format, encoding=encoding, timezone=timezone, service=service)
    analysis = Analysis(reading, logs_config(config))
    tuned = tuning(config)
    analysis.read(*files)
    report = report_with_charts(analysis, html, files, tuned) if html else analysis.report(Replay(tuning=tuned))
    if as_json:
        print_json(report)
    else:
        print_verdict(report)
    if fail_on_storm and any(storm["severity"] == "critical" for storm in report["storms"]):
        raise typer.Exit(1)
