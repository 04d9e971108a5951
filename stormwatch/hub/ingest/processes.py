"""Makes a process count once when it both runs the agent and exports its spans over OTLP."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache

from stormwatch.core.breakers import is_only_of_breakers
from stormwatch.core.counts import Row, Source, by_second
from stormwatch.core.keys import Process, Service
from stormwatch.core.wire import Delivery
from stormwatch.hub.ingest.senders import SILENT_SECONDS, SenderRegistry

_UUID = re.compile(r"[0-9a-fA-F-]{32,36}")
_REMEMBERED_SECONDS = 900
_MAX_EXPORTERS = 50_000


@dataclass(slots=True)
class _CountedPeriod:
    """A process, and the seconds for which one source counts it. Both ends are included."""

    process: Process
    first: float
    last: float
    heard_at: float
    sees_spans: bool = True


class ProcessTracker:
    """Matches the processes that export spans with those that run the agent.

    The agent sees every span of its process, so those spans are skipped while the agent is connected. If the hub
    counted them because it could not hear the agent, it skips what the agent later sends for the same seconds.
    """

    def __init__(self, senders: SenderRegistry, clock: Callable[[], float]) -> None:
        self._senders = senders
        self._clock = clock
        self._lock = threading.Lock()
        self._now = clock()
        self._agents: dict[Hashable, _CountedPeriod] = {}
        self._exporters: dict[Hashable, _CountedPeriod] = {}
        # For each service, the kinds of id that its processes have. `_id_kinds` explains them.
        self._agent_id_kinds: dict[Service, set[frozenset[str]]] = {}
        self._exporter_id_kinds: dict[Service, dict[frozenset[str], float]] = {}

    def refresh(self) -> None:
        """Look up the agents that any hub knows of. Call this before each round of spans."""
        now = self._now = self._clock()
        agents: dict[Hashable, _CountedPeriod] = {}
        id_kinds = defaultdict(set)
        for status in sorted(self._senders.all(), key=lambda each: each.heard_at):
            if (sender := status.sender).kind == "agent":
                process, heard_at = sender.process, now if status.polls else status.heard_at
                _store(agents, _CountedPeriod(process, 0, heard_at + SILENT_SECONDS, heard_at, sender.sees_spans))
                if now - heard_at < 2 * SILENT_SECONDS:
                    id_kinds[process.service].add(_id_kinds(process))
        self._agents, self._agent_id_kinds = agents, dict(id_kinds)
        with self._lock:
            self._exporters = {
                key: each for key, each in self._exporters.items() if now - each.heard_at < _REMEMBERED_SECONDS
            }
        self._exporter_id_kinds = {
            service: recent
            for service, heard in self._exporter_id_kinds.items()
            if (recent := {kinds: at for kinds, at in heard.items() if now - at < 2 * SILENT_SECONDS})
        }

    def should_count_span(self, process: Process, second: int) -> bool:
        """Whether to count a span of this process that ended in this second, by the process's own clock."""
        exporter, agent, id_kinds = _find(self._exporters, process), _find(self._agents, process), _id_kinds(process)
        if agent is not None and not agent.sees_spans:
            id_kinds = frozenset()  # Its guard repeats only some of these spans, so a source is chosen for each target.
        elif exporter is None or not exporter.first <= second <= exporter.last:
            if agent is not None and min(second, self._now) <= agent.last:
                return False
            self._note_counted(exporter, agent, process, second)
        self._exporter_id_kinds.setdefault(process.service, {})[id_kinds] = self._now
        return True

    def labelled(self, rows: list[Row]) -> list[Row]:
        """Mark the rows of spans that certainly come from other processes than the service's agents."""
        separate = {
            service
            for service, agents in self._agent_id_kinds.items()
            if all(agent & exporter for agent in agents for exporter in self._exporter_id_kinds.get(service, ()))
        }
        if not separate:
            return rows
        return [row._replace(source=Source.OTLP_SEPARATE) if row.key.owner in separate else row for row in rows]

    def without_repeats(self, delivery: Delivery) -> Delivery:
        """Remove an agent's rows for the seconds in which its process was counted from its exported spans."""
        exporter = _find(self._exporters, delivery.sender.process) if self._exporters else None
        if exporter is None or not delivery.sender.sees_spans:
            return delivery

        def new_parts(row: Row) -> list[Row]:
            # Rows about circuit breakers are always new, because spans never show them.
            if row.counters.first_second(row.second) > exporter.last or is_only_of_breakers(row.counters.sums):
                return [row]
            return [part for part in by_second(row) if not exporter.first <= part.second <= exporter.last]

        batches = [
            batch._replace(rows=[part for row in batch.rows for part in new_parts(row)]) for batch in delivery.batches
        ]
        return delivery._replace(batches=batches)

    def _note_counted(
        self, exporter: _CountedPeriod | None, agent: _CountedPeriod | None, process: Process, second: int
    ) -> None:
        """Record that this second of a process was counted from its exported spans."""
        # If the agent has been heard since the last counted span, the seconds in between were the agent's.
        if exporter is not None and (agent is None or agent.heard_at < exporter.heard_at):
            exporter.first, exporter.last = min(exporter.first, second), max(exporter.last, second)
            exporter.heard_at = self._now
        elif len(self._exporters) < _MAX_EXPORTERS:
            with self._lock:
                _store(self._exporters, _CountedPeriod(process, second, second, self._now))


@lru_cache(maxsize=16_384)
def _id_kinds(process: Process) -> frozenset[str]:
    """The kinds of id that a process has, such as "pid". Only processes that share one can be compared."""
    return frozenset(_keys(process))


@lru_cache(maxsize=16_384)
def _keys(process: Process) -> dict[str, Hashable]:
    """The key to look a process up by, for each kind of id that it has."""
    keys: dict[str, Hashable] = {}
    if instance := process.instance:
        keys["instance"] = (process.service, instance)  # An id such as "web-0" is unique only within its service.
        # A UUID matches even if `install()` gives the service another name than its spans do, but only within one
        # scope. Otherwise a sender could have another team's data skipped by giving that team's id.
        if _UUID.fullmatch(instance):
            keys["uuid"] = (process.partition, instance)
    if process.host and process.pid:
        keys["pid"] = (process.service, process.host, process.pid)
    return keys


def _store(periods: dict[Hashable, _CountedPeriod], period: _CountedPeriod) -> None:
    periods.update(dict.fromkeys(_keys(period.process).values(), period))


def _find(periods: dict[Hashable, _CountedPeriod], process: Process) -> _CountedPeriod | None:
    """The period of this process, if any. Instance ids decide where both have one, and otherwise host and pid do."""
    for key in _keys(process).values():
        found = periods.get(key)
        if found and (found.process.instance == process.instance or not (found.process.instance and process.instance)):
            return found
    return None
