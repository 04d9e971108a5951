"""Prints the quotas and the costs in a status document."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from stormwatch.core.keys import describe
from stormwatch.core.phrases import number, percent, plural
from stormwatch.detect.costs.report import incident_cost

Document = Mapping[str, Any]
QUOTAS_SHOWN = 15
_SERVICES_NAMED = 3


def quota_table(quotas: Sequence[Document]) -> Table:
    figures = (Column(name, justify="right", no_wrap=True) for name in ("left", "of", "share\nleft"))
    headings = (Column(name, overflow="fold") for name in ("provider", "account", "quota"))
    table = Table(*headings, *figures, Column("used by", overflow="fold"), box=box.SIMPLE_HEAD, pad_edge=False)
    for quota in quotas[:QUOTAS_SHOWN]:
        users = ", ".join(f"{each['service']} {percent(each['share'])}" for each in quota["services"][:_SERVICES_NAMED])
        names = (describe(quota["target"], None, quota["model"]), quota["account"] or "unknown", quota["name"])
        left = (number(quota["remaining"]), number(quota["limit"]), percent(quota["remaining_ratio"]))
        table.add_row(*map(Text, (*names, *left, users)), style="yellow" if quota["low"] else None)
    return table


def cost_sentences(storms: Sequence[Document]) -> Iterator[str]:
    """Say what one incident has wasted in all and, if it has several services, in each."""
    cost = incident_cost(storms)
    if cost and cost["wasted_attempts"]:
        yield cost["text"]
        for each in cost["services"] if len(cost["services"]) > 1 else ():
            attempts = plural(each["wasted_attempts"], "attempt")
            yield f"{each['service']} wasted {attempts}. Their cost is {each['amount']}."
