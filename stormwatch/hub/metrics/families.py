"""Gathers the samples of one scrape, in Prometheus's text format.

prometheus_client could write them, but it takes ten times as long, because it formats an edge's labels anew for each
of the edge's metrics.
"""

from collections.abc import Callable, Mapping
from functools import cache

from stormwatch.core.keys import Edge, Service
from stormwatch.hub.paging.labels import Rules, labels_of

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_Pairs = tuple[tuple[str, str], ...]


class MetricFamily:
    """One metric, with its HELP text and a sample for each set of labels."""

    def __init__(self, name: str, text: str, format_labels: Callable[[_Pairs], str]) -> None:
        self._name, self._format_labels = f"stormwatch_{name}", format_labels
        kind = "counter" if name.endswith("_total") else "gauge"
        self.lines = [f"# HELP {self._name} {_escaped(text)}\n", f"# TYPE {self._name} {kind}\n"]

    def add(self, labels: Mapping[str, str], value: float | None) -> None:
        """Add a sample. A value of None means "unknown" and adds nothing, so that it cannot be mistaken for 0."""
        if value is not None:
            self.lines.append(f"{self._name}{self._format_labels(tuple(labels.items()))} {float(value)}\n")


class Scrape:
    """The metrics of one request to /metrics."""

    def __init__(self, rules: Rules) -> None:
        self._families: list[MetricFamily] = []
        self._configured_labels = cache(lambda service: labels_of(service, rules))
        self._format_labels = cache(_format_labels)

    def encoded(self) -> bytes:
        return b"".join("".join(family.lines).encode() for family in self._families)

    def family(self, name: str, text: str) -> MetricFamily:
        """Start a metric with this HELP text. It is a counter if its name ends in `_total`, and otherwise a gauge."""
        self._families.append(family := MetricFamily(name, text, self._format_labels))
        return family

    def labels(self, key: Edge | Service) -> dict[str, str]:
        """The labels that name an edge or a service, with those that the config's `[labels]` adds for the service."""
        # The label is `service_name`, because Kubernetes scrapers overwrite a label called `service`.
        labels = {"environment": key.environment, "site": key.site, "service_name": key.service}
        if isinstance(key, Edge):
            labels |= {"target": key.target, "model": key.model}
        return labels | self._configured_labels(key.service)


def _format_labels(pairs: _Pairs) -> str:
    quoted = [(name, _escaped(value).replace('"', r"\"")) for name, value in sorted(pairs)]
    return "{" + ",".join([f'{name}="{value}"' for name, value in quoted]) + "}" if pairs else ""


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")
