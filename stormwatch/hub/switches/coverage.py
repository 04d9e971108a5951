"""Works out how much of an edge's traffic a switch can reach, and what would let it reach the rest."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from stormwatch.core import sums
from stormwatch.core.counts import Row, Source
from stormwatch.core.keys import Service
from stormwatch.core.policy import ANY, Level, Mode, Scope
from stormwatch.core.wire import Sender
from stormwatch.gateways import abilities
from stormwatch.gateways.gateway import serves
from stormwatch.hub.ingest.senders import SenderStatus

_LITTLE = 0.1  # A switch that reaches less than this share of an edge does not reach it, and likewise for missing it.

NO_GATEWAY = "only a gateway can refuse these callers, and none is connected. Run `stormwatch gateway` beside yours."
_NO_ENFORCER = (
    "nothing there can apply a switch. Add stormwatch.install() to a Python app. In any other language, run "
    "`stormwatch proxy --service SERVICE --upstream NAME=URL` beside the app, and change its base URL for an HTTP "
    "target to http://127.0.0.1:9320/NAME. Or run `stormwatch gateway` beside a gateway that it calls through."
)
_UNPROXIED = (
    "those calls do not pass through `stormwatch proxy`. If the target speaks HTTP, give the proxy `--upstream "
    "NAME=URL` for it, and change the base URL in each of the app's processes to the proxy's address and /NAME."
)
_UNREFUSABLE_AT_PROXY = (
    "the proxy cannot tell those retries from new calls, because they have no body, a very large one, or a new trace "
    "id. Have the app number its retries in the header x-retry-count, or use the level shed."
)
_UNGUARDED = "those calls pass through no guard. Run `stormwatch doctor` in each of the app's environments to see why."
_UNREFUSABLE = (
    "the guard cannot tell those retries from new calls, as when a hand-written loop changes each request. Retry with "
    "`stormwatch.retry`, or use the level shed."
)


@dataclass(frozen=True, slots=True)
class EdgeCoverage:
    """How far a switch reaches on one edge."""

    levels: Mapping[Level, float] = field(default_factory=dict)  # The share of traffic that gets each level.
    unrefusable: float = 0  # The share of that traffic's retries that look like new calls to the enforcer.
    share: float = 0  # The share of what the switch is meant to stop that it can stop.
    obstacle: str = ""  # Why it misses the rest, with the remedy. It is empty if it misses little.

    @property
    def is_reached(self) -> bool:
        return self.share >= _LITTLE


class Coverage:
    """The enforcers that the hub knows at one moment."""

    def __init__(self, senders: Iterable[SenderStatus], now: float) -> None:
        connected: defaultdict[Service, list[Sender]] = defaultdict(list)
        gone: defaultdict[Service, list[Sender]] = defaultdict(list)
        self._gateways: list[Sender] = []
        for status in senders:
            sender = status.sender
            if sender.kind in ("agent", "proxy"):
                (connected if status.is_here(now) else gone)[sender.owner].append(sender)
            elif sender.kind == "gateway" and status.is_here(now) and sender.mode == Mode.ENFORCE:
                self._gateways.append(sender)
        # A service of short jobs may have no process at this moment. Its next one will be like its last ones.
        self._agents = dict(gone | connected)
        self._shares: dict[tuple[Service, Level], dict[Level, float]] = {}  # A cache of who applies which level.

    def gateways(self, scope: Scope, level: Level) -> list[Sender]:
        """The gateways that can apply this switch."""
        return [
            gateway
            for gateway in self._gateways
            if serves(gateway.owner, scope) and not gateway.trouble
            if all(each.enforces for each in abilities.shortfalls(gateway.gateway, scope, level))
        ]

    def of(self, row: Row, scope: Scope, level: Level) -> EdgeCoverage:
        """How far a switch reaches on an edge in its scope, given the edge's recent counts."""
        counters, owner = row.counters, row.key.owner
        # A mesh serves every service, but it can cut only the retries that it makes and counts itself.
        mesh = owner._replace(service=ANY) if row.source in (Source.LOG, Source.COUNTERS) else owner
        if any(gateway.owner in (owner, mesh) for gateway in self.gateways(scope, level)):
            return EdgeCoverage({level: 1}, share=1)
        attempts, agents = counters[sums.ATTEMPTS], self._agents.get(owner, [])
        guarded = min(counters[sums.GUARDED] / attempts, 1) if attempts else 1
        # Only a guard counts GUARDED, so one is running even if the hub has just started and has not heard from it.
        if (enforcing := self._shares.get((owner, level))) is None:
            applied = Counter(_level_applied(agent, level) for agent in agents) or Counter([level])
            shares = {each: count / applied.total() for each, count in applied.items() if each}
            enforcing = self._shares[owner, level] = shares
        willing = sum(enforcing.values())
        reached = min(guarded, willing)
        unrefusable = min(counters[sums.UNREFUSABLE] / max(counters[sums.RETRIES] * guarded, 1), 1)
        share = reached if level is Level.SHED else reached * (1 - unrefusable)
        only_proxies = {agent.kind for agent in agents} == {"proxy"}
        if share > 1 - _LITTLE:
            obstacle = ""
        elif willing < 1 and willing <= guarded + _LITTLE:
            modes = " or ".join(sorted({agent.mode for agent in agents} - {Mode.ENFORCE.value}))
            obstacle = f"its processes run in the mode {modes}. Restart them with STORMWATCH_MODE=enforce."
        elif guarded <= 1 - unrefusable:
            obstacle = _UNPROXIED if only_proxies else _UNGUARDED if agents or guarded else _NO_ENFORCER
        else:
            obstacle = _UNREFUSABLE_AT_PROXY if only_proxies else _UNREFUSABLE
        levels = {each: part * reached / willing for each, part in enforcing.items()}
        return EdgeCoverage(levels, unrefusable, share, obstacle)


def _level_applied(agent: Sender, level: Level) -> Level | None:
    """The level at which a process applies a switch, or None if it does not."""
    if agent.mode != Mode.ENFORCE:
        return None
    highest = Level(agent.highest_level) if agent.highest_level in list(Level) else level
    return min(level, highest, key=lambda each: each.strictness)
