"""Prints a status document for a person to read."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from stormwatch.cli.common import output
from stormwatch.cli.notes import note_sentences, stopped_sentences, with_open_breaker
from stormwatch.cli.quotas import QUOTAS_SHOWN, cost_sentences, quota_table
from stormwatch.core.notes import HIDE_RETRIES, UNDECIDED, NoteCode
from stormwatch.core.page_delivery import FAILING_RECEIVER_REMEDY, failing_receiver_sentence, undelivered_sentences
from stormwatch.core.phrases import edge_name, explanation, headline, number, percent, plural, times
from stormwatch.core.silence_phrases import handling_sentences

Document = Mapping[str, Any]
_EDGES_SHOWN = 30
_CHAINS_SHOWN = 5
_NOTABLE_LOAD = 1.2
_SPOTS_SHOWN = 10


def print_verdict(report: Document) -> None:
    """Print the verdict, and then the storms, edges, call chains, totals and notes behind it."""
    _print_headline(report)
    _print_blind_spots(report.get("blind_spots", ()))
    for receiver in report.get("receivers", ()):
        if receiver["error"]:
            sentence = failing_receiver_sentence(receiver["name"], receiver["error"])
            output.print(f"{sentence} {FAILING_RECEIVER_REMEDY}", style="bold red")
    for storms in _by_incident(report["storms"]):
        _print_incident(storms, from_hub="receivers" in report)
    if report["edges"]:
        print_table(_edge_table(report["edges"][:_EDGES_SHOWN]))
    if len(report["edges"]) > _EDGES_SHOWN:
        output.print(f"{plural(len(report['edges']) - _EDGES_SHOWN, 'calmer row')} not shown; --json has all.")
    for sentence in stopped_sentences(report["edges"]):
        output.print(sentence)
    if report.get("quotas"):
        _print_quotas(report["quotas"], said=report.get("standing", {}).get("detail", ""))
    if report["chains"]:
        _print_chains(report["chains"])
    output.print(_totals_line(report["totals"]))
    for sentence in note_sentences(report):
        output.print(sentence)


def _print_headline(report: Document) -> None:
    """Print the verdict on the totals, unless the hub has a doubt about the present, which totals cannot show."""
    standing = report.get("standing")
    if standing and standing["look"] not in ("calm", "critical"):
        output.print(standing["headline"], style="bold yellow")
        output.print(standing["detail"])
    else:
        sentence, colour = sum_up(report)
        output.print(sentence, style=f"bold {colour}")


def _print_blind_spots(spots: Sequence[Document]) -> None:
    for spot in spots[:_SPOTS_SHOWN]:
        output.print(f"  {edge_name(spot)}: {spot['text']} {spot['remedy']}", style="yellow")
    if len(spots) > _SPOTS_SHOWN:
        output.print(f"  {plural(len(spots) - _SPOTS_SHOWN, 'more blind spot')} not shown; --json has all.")
    codes = {spot["code"] for spot in spots}
    if NoteCode.NGINX_HIDES_RETRIES in codes:
        output.print("  `stormwatch export DIR` writes the log format to paste, as exporters/nginx/log_format.conf.")
    if codes & {"stopped", "revoked"}:
        output.print("  To forget a service, run `stormwatch forget SERVICE`.")


def _print_incident(storms: list[Document], *, from_hub: bool) -> None:
    output.print()
    if len(storms) > 1:
        output.print(f"One incident of {_count_members(storms)}:", style="bold")
    for storm in storms:
        _print_storm(storm, from_hub=from_hub)
    if storms[0]["paged_at"] or any(storm["findings"] for storm in storms):
        sentences = explanation(storms)
        if sentences and len(storms) > 1:  # Without a heading, the sentences would seem to be about the last storm.
            output.print("For the whole incident:", style="bold")
        for sentence in sentences:
            output.print(f"  - {sentence}")
    for sentence in cost_sentences(storms):
        output.print(f"  - {sentence}")


def _print_quotas(quotas: list[Document], said: str) -> None:
    """Print the quotas, and each warning that is not in what has been `said` already."""
    print_table(quota_table(quotas))
    if len(quotas) > QUOTAS_SHOWN:
        output.print(f"{plural(len(quotas) - QUOTAS_SHOWN, 'fuller quota')} not shown; --json has all.")
    for quota in quotas[:QUOTAS_SHOWN]:
        if quota["low"] and quota["warning"] not in said:
            output.print(quota["warning"], style="yellow")


def _print_chains(chains: list[Document]) -> None:
    output.print("Worst cases, from the most attempts seen at each layer:")
    for chain in chains[:_CHAINS_SHOWN]:
        where = "/".join(filter(None, (chain["environment"], chain["site"])))
        output.print(f"  {f'In {where}: ' if where else ''}{chain['text']}")
    if len(chains) > _CHAINS_SHOWN:
        output.print(f"  {plural(len(chains) - _CHAINS_SHOWN, 'milder chain')} not shown; --json has all.")


def print_table(table: Table) -> None:
    """Print a table. In a pipe it is never wrapped, because a name that is split in two cannot be searched for."""
    (output if output.is_terminal else Console(width=1000)).print(table, soft_wrap=False)


def sum_up(report: Document) -> tuple[str, str]:
    """Return the verdict and its colour. It is green only if there is no storm, and one could have been seen."""
    storms, edges = report["storms"], report["edges"]
    critical = [storm for storm in storms if storm["severity"] == "critical"]
    filtered = NoteCode.LOG_LOOKS_FILTERED in report["read"].get("note_codes", ())
    if critical:
        ended = all(storm["state"] == "resolved" for storm in critical)
        incidents = len({storm["incident_id"] for storm in critical})
        grouped = f" in {plural(incidents, 'incident')}" if incidents < len(critical) else ""
        drill = "Drill: " if all(storm["drill"] for storm in critical) else ""
        doubt = " But the log looks filtered; see the note below." if filtered else ""
        return (
            f"{drill}{plural(len(critical), 'retry storm')}{grouped}{', now over' if ended else ''}.{doubt}",
            "yellow" if ended else "red",
        )
    if storms:
        return f"No critical storm, but {plural(len(storms), 'warning')}.", "yellow"
    logs = report["read"].get("logs")
    if logs and report["totals"]["retries"] is None:
        return "No verdict on retries: they are not visible in this format.", "yellow"
    if logs and (report["totals"]["calls"] is None or not any(log["has_times"] for log in logs)):
        return "No verdict: storms are not visible in this format.", "yellow"
    if not edges:
        what = "outbound requests" if report["totals"]["inbound"] else "requests"
        return f"No verdict: no {what} were seen.", "yellow"
    worst = edges[0]
    if (worst["amplification"] or 0) > _NOTABLE_LOAD:
        load = f"{edge_name(worst)} carried {times(worst['amplification'])} its load"
        return f"No retry storm, but {load}. That was too brief, or involved too few calls, to page.", "yellow"
    if doubted := [edge for edge in edges if UNDECIDED.intersection(edge.get("note_codes", ()))]:
        return f"No verdict yet on {edge_name(doubted[0])}. Its note says why.", "yellow"
    if all(edge["amplification"] is None for edge in edges):
        reason = "this source does not record retries, and has no baseline of attempts per request yet"
        return f"No verdict: {reason}.", "yellow"
    if report["read"].get("partial"):
        return "No retry storm in what could be read, but the part that was skipped could hide one.", "yellow"
    if any(map(_hides_retries, (*edges, *report.get("services", ())))):
        return "No retry storm where retries are visible. The notes say where they are not.", "yellow"
    if stuck := with_open_breaker(edges):
        return f"No retry storm, but a circuit breaker on {edge_name(stuck[0])} is still open.", "yellow"
    if unpaid := [edge for edge in edges if edge.get("billing")]:
        return f"No retry storm, but a balance or a spending limit is used up on {edge_name(unpaid[0])}.", "yellow"
    if any(quota["low"] for quota in report.get("quotas", ())):
        return "No retry storm, but a quota is running low.", "yellow"
    return "No retry storm.", "green"


def _hides_retries(part: Document) -> bool:
    """Whether a note on this edge or service says that retries cannot be seen. A note with no code might say so."""
    return bool(HIDE_RETRIES.intersection(part["note_codes"]) if "note_codes" in part else part["notes"])


def _by_incident(storms: list[Document]) -> list[list[Document]]:
    """Group the storms by incident. Critical storms come first, and so do the incidents that have one."""
    incidents: dict[str, list[Document]] = {}
    for storm in sorted(storms, key=lambda storm: storm["severity"] != "critical"):
        incidents.setdefault(storm["incident_id"], []).append(storm)
    return list(incidents.values())


def _count_members(storms: list[Document]) -> str:
    """Count an incident's storms and warnings separately, as the verdict does."""
    critical = sum(storm["severity"] == "critical" for storm in storms)
    counts = {"storm": critical, "warning": len(storms) - critical}
    return " and ".join(plural(count, noun) for noun, count in counts.items() if count)


def _print_storm(storm: Document, *, from_hub: bool) -> None:
    colour = "red" if storm["severity"] == "critical" else "yellow"
    output.print(Text.assemble((storm["severity"].upper(), f"bold {colour}"), " ", headline(storm, "when_paged")))
    facts = [f"{storm['kind']}, {storm['state']}", f"started {storm['started_at']}"]
    if storm["paged_at"]:
        green = {True: " while errors were green", False: " with errors already showing", None: ""}
        verb = "detected as critical" if from_hub else "would have paged"
        facts.append(f"{verb} {storm['paged_at']}{green[storm['green_when_paged']]}")
    accepted = [each for each in storm.get("deliveries") or () if each["accepted_at"]]
    facts += [f"paged through {each['receiver']} {each['accepted_at']}" for each in accepted]
    if storm["ended_at"]:
        facts.append(f"ended {storm['ended_at']}")
    if storm["peak_amplification"]:
        facts.append(f"peak {times(storm['peak_amplification'])}")
    if from_hub and not storm["ended_at"]:
        facts.append(f"id {storm['id']}")
    output.print("  " + "; ".join(facts))
    for sentence in handling_sentences(storm):
        output.print(f"  {sentence}")
    for note in storm.get("autopilot", ())[-1:]:
        output.print(f"  At {note['at']}: {note['text']}")
    for sentence in undelivered_sentences(storm):
        output.print(f"  {sentence}", style="red")
    if storm["latest"]["note"]:
        output.print(f"  {storm['latest']['note']}")
    if storm["example_trace_ids"]:
        output.print("  example traces: " + " ".join(storm["example_trace_ids"]))


def _edge_table(edges: list[Document]) -> Table:
    figures = ("attempts", "calls", "retries", "attempts\nper call", "attempts\nper request", "429s")
    columns = (Column(name, justify="right", no_wrap=True) for name in figures)
    table = Table(Column("service → target", overflow="fold"), *columns, "source", box=box.SIMPLE_HEAD, pad_edge=False)
    for edge in edges:
        seen = [edge["source"], edge["retries"] and edge["retries_are"], edge["sampled"] and "sampled"]
        table.add_row(
            Text(edge_name(edge)),
            *(number(edge[name]) for name in ("attempts", "calls", "retries")),
            times(edge["amplification"]),
            times(edge["ratio"]),
            number(edge["http_429"]),
            ", ".join(filter(None, seen)),
        )
    return table


def _totals_line(totals: Document) -> str:
    line = "Inbound requests unknown"
    if totals["inbound"] is not None:
        line = f"{plural(totals['inbound'], 'inbound request')} ({plural(totals['inbound_errors'], 'error')})"
    line += ", attempts unknown" if totals["attempts"] is None else f", {plural(totals['attempts'], 'attempt')}"
    if totals["retries"] is not None and totals["calls"] is not None:
        line += f" ({percent(totals['retries'] / max(totals['attempts'], 1))} retries)"
    if totals["breaker_transitions"]:
        line += f", {plural(totals['breaker_transitions'], 'breaker transition')}"
    if totals["failovers"]:
        line += f", {plural(totals['failovers'], 'failover')}"
    by_model = [f"{model or 'model unknown'} {count:,}" for model, count in (totals["http_429_by_model"] or {}).items()]
    return line + "." + (f" 429s: {', '.join(by_model)}." if by_model else "")
