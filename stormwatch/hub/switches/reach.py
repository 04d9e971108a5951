"""Works out what a switch's scope reaches: the known edges in it, and the processes that can enforce it."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from stormwatch.core.keys import OTHER, OTHER_SERVICE, Edge, Route, Service
from stormwatch.core.policy import ANY, Level, Mode, Scope
from stormwatch.core.storms import DRILL_SITE, Storm
from stormwatch.core.wire import Sender, Shortfall
from stormwatch.gateways import abilities
from stormwatch.gateways.gateway import serves
from stormwatch.hub.ingest.senders import SenderStatus
from stormwatch.hub.switches.load import covers_route

ENFORCING_KINDS = ("agent", "proxy", "gateway")
_PENDING = "not confirmed yet"
_NOT_A_NAME = f"`{OTHER}` stands for the names past a limit, and no request has it. Name the real service or target"
_MOST_NAMED = 3
_GATEWAY_NAMES = {"haproxy": "HAProxy", "nginx": "nginx", "envoy": "Envoy"}


@dataclass(frozen=True, slots=True)
class EnforcerSummary:
    """How many of the processes in a switch's scope enforce it, with a sentence about those that do not."""

    enforcing: int
    total: int
    pending: int  # These processes can enforce the switch, but have not yet confirmed that they hold it.
    text: str


def count_enforcers(
    scope: Scope,
    level: Level,
    version: str,
    present: Iterable[SenderStatus],
    edges: Collection[Edge],
    switch_id: str = "",
) -> EnforcerSummary:
    """Count the processes that enforce a switch. `version` is the current policy's. A preview has no `switch_id`."""
    if is_overflow(scope, edges):
        return EnforcerSummary(0, 0, 0, f"nothing enforces this scope: {_NOT_A_NAME}.")
    obstacles: Counter[str | None] = Counter()
    caveats: dict[str, None] = {}
    in_scope = enforcers_in_scope(scope, present, edges)
    for status in in_scope:
        falling_short = shortfalls(status.sender, scope, level, switch_id)
        obstacle = _obstacle(status, level, version)
        if obstacle is None and not all(each.enforces for each in falling_short):
            obstacle = "unable to apply it"
        obstacles[obstacle] += 1
        caveats |= {f" {_gateway_name(status.sender)} {each.text}.": None for each in falling_short}
    enforcing = obstacles.pop(None, 0)
    if enforcing:
        text = f"enforced by {enforcing} of {len(in_scope)} {_kind_of(in_scope)}"
    elif in_scope:
        text = "nothing enforces this scope"
    else:
        missing = (
            "`stormwatch gateway`" if scope.gateway_only else "process with stormwatch.install() or `stormwatch proxy`"
        )
        text = f"nothing enforces this scope: no {missing} is in it"
    if obstacles:
        text += ": " + ", ".join(f"{count} {obstacle}" for obstacle, count in obstacles.most_common())
    return EnforcerSummary(
        enforcing, len(in_scope), obstacles[_PENDING], text + "." + "".join(list(caveats)[:_MOST_NAMED])
    )


def _kind_of(enforcers: Sequence[SenderStatus]) -> str:
    """What these enforcers are, as a noun to follow their number."""
    kinds, several = {status.sender.kind for status in enforcers}, len(enforcers) > 1
    if kinds == {"gateway"}:
        return "gateways" if several else "gateway"
    if "gateway" in kinds:
        return "running app processes and gateways"
    return "running app processes" if several else "running app process"


def is_overflow(scope: Scope, edges: Iterable[Edge]) -> bool:
    """Whether the scope selects only what is counted under `other`. A real host or service may have that name too."""
    if scope.gateway_only or not (scope.names_overflow or scope.service == OTHER):
        return scope.names_overflow
    covered = [edge for edge in edges if scope.covers(edge)]
    if scope.names_overflow:
        return all(edge.target == OTHER for edge in covered)
    return bool(covered) and all(edge.owner == OTHER_SERVICE for edge in covered)


def enforcers_in_scope(scope: Scope, present: Iterable[SenderStatus], edges: Collection[Edge]) -> list[SenderStatus]:
    """The connected agents, proxies and gateways that a switch with this scope would apply to."""
    names_an_edge = (scope.target, scope.model) != (ANY, ANY)
    calling = {edge.owner for edge in edges if scope.covers(edge)} if names_an_edge else set()
    return [status for status in present if _is_in_scope(scope, status, calling)]


def shortfalls(sender: Sender, scope: Scope, level: Level, switch_id: str) -> list[Shortfall]:
    """The ways in which a gateway cannot do exactly what a switch says.

    The gateway's own report is used if there is one. Otherwise the known limits of its kind of gateway are used.
    """
    said = [each for each in sender.shortfalls if switch_id in each.switches]
    known = said or abilities.shortfalls(sender.gateway, scope, level)
    return [each for each in known if not each.enforces] or known


def gateway_warnings(scope: Scope, level: Level, gateways: Iterable[SenderStatus], switch_id: str) -> list[str]:
    """One sentence for each way in which gateways fall short of a switch, naming their hosts."""
    hosts: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for sender in (status.sender for status in gateways):
        if sender.trouble:
            hosts[_gateway_name(sender), f"is not confirmed to hold this switch. {sender.trouble}"].add(sender.host)
            continue
        for each in shortfalls(sender, scope, level, switch_id):
            text = f"{each.text}." if each.enforces else f"does nothing for this switch: it {each.text}."
            hosts[_gateway_name(sender), text].add(sender.host)
    return [f"{name} on {some_of(sorted(where))} {text}" for (name, text), where in hosts.items()]


def some_of(names: Sequence[str], most: int = _MOST_NAMED) -> str:
    """List the first few names, and say how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _gateway_name(sender: Sender) -> str:
    return _GATEWAY_NAMES.get(sender.gateway, "The gateway")


def _is_in_scope(scope: Scope, status: SenderStatus, calling: Collection[Service]) -> bool:
    sender = status.sender
    if sender.kind not in ENFORCING_KINDS or not serves(sender.owner, scope):
        return False
    if scope.gateway_only:
        return sender.kind == "gateway"
    # A scope that names only a target applies to the whole fleet, but only the services that call it are counted.
    if scope.service != ANY or not calling:
        return True
    return sender.owner in calling or sender.service == ANY


def _obstacle(status: SenderStatus, level: Level, version: str) -> str | None:
    """Why a process does not enforce a switch of this level, or None if it does."""
    sender = status.sender
    if sender.trouble:
        return "cannot reach or change its gateway"
    if sender.mode != Mode.ENFORCE:
        return f"in mode {sender.mode}"
    if sender.highest_level in list(Level) and Level(sender.highest_level).strictness < level.strictness:
        return f"limited to the level {sender.highest_level}"
    return None if status.version == version else _PENDING


def why_unsafe_in_a_drill(scope: Scope, open_storms: Iterable[Storm]) -> str | None:
    """A sentence if the only storms in a scope are a drill's, and real processes would obey the switch too."""
    covered = [storm for storm in open_storms if scope.covers(storm.edge)]
    if scope.site != ANY or not covered or not all(storm.is_drill for storm in covered):
        return None
    return (
        "The only storm in this scope is a drill, but the switch would also reach real processes. For the drill, add "
        f"--site {DRILL_SITE}. For real traffic, name its site, or give --site '' if it has none."
    )


def environments(scope: Scope, edges: Iterable[Edge], services: Iterable[Service]) -> list[str]:
    """The environments that a scope covers.

    Services are checked as well as edges. One known only from its access log has no edges, but its gateway can shed.
    """
    everything = (*edges, *(Edge(*service, ANY, ANY) for service in services))
    return sorted({edge.environment for edge in everything if scope.covers(edge)})


def why_nothing_matches(scope: Scope, known: Collection[Edge] | Collection[Route]) -> str | None:
    """A warning, with the nearest names, if the scope covers nothing in `known`.

    `known` must hold routes if the scope names a route or a client, and edges otherwise.
    """
    if any(_covers(scope, each) for each in known):
        return None
    parts = Route._fields[:5] if scope.gateway_only else Edge._fields
    opening = "This scope matches no route seen lately" if scope.gateway_only else "This scope matches no known calls"
    if not known:
        return f"{opening}: the hub has seen none yet."
    hints = []
    for part in parts:
        asked = getattr(scope, part)
        alone = replace(Scope(), **{part: asked})
        if not any(_covers(alone, each) for each in known):
            names = {getattr(each, part) for each in known}
            nearest = difflib.get_close_matches(asked, names, n=3, cutoff=0)
            hints.append(f"No {part} is called {asked!r}; the nearest: {', '.join(map(repr, nearest))}.")
    advice = " ".join(hints) or "Each name is known, but they have not been seen together."
    return f"{opening}. {advice}"


def _covers(scope: Scope, key: Edge | Route) -> bool:
    return scope.covers(key) if isinstance(key, Edge) else covers_route(scope, key)
