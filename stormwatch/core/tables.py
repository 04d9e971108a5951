"""Writes rows of counts as tables for sending, and reads them back.

There is a table for each second, service and kind of key, and a column for each sum. So a name is written once, however
many rows have it, and a hub can check a table's numbers all at once.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from stormwatch.core import sums
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.counts import MAX_EXAMPLES, MAX_SPREAD, CounterSet, Row, Source
from stormwatch.core.keys import Edge, Fanout, Route, SeriesKey, clean_name
from stormwatch.core.quota_sampler import MAX_ACCOUNTS
from stormwatch.core.semantics.quotas import MAX_QUOTAS, QuotaReading

_NAME_COLUMNS = {"edge": ("target", "model"), "route": ("route", "client"), "fanout": ("target", "model", "route")}
_DECIMALS = 4
_MAX_NUMBER = 2**53
_CELLS = frozenset((int, float, type(None)))
_keys: BoundedDict[object, SeriesKey] = BoundedDict(100_000)  # Cleaning the names of every row would be slow.

_Names = tuple[str, ...]


def tables_of(rows: Iterable[Row]) -> list[dict[str, Any]]:
    grouped: dict[tuple[int, Source, _Names, str], list[tuple[_Names, CounterSet]]] = {}
    for second, source, series_key, counters in rows:
        names: _Names
        if isinstance(series_key, Fanout):
            kind, names = "fanout", (*series_key.edge, series_key.route)
        else:
            kind, names = "edge" if isinstance(series_key, Edge) else "route", series_key[:5]
        grouped.setdefault((second, source, names[:3], kind), []).append((names[3:], counters))
    return [_table(*key, members) for key, members in grouped.items()]


def _table(
    second: int, source: Source, owner: _Names, kind: str, rows: list[tuple[_Names, CounterSet]]
) -> dict[str, Any]:
    # Rows and sums are sorted, since what is alike compresses best side by side.
    names, counter_sets = zip(*sorted(rows, key=lambda row: row[0]), strict=True)
    columns: dict[str, list[float | None]] = {}
    for place, counters in enumerate(counter_sets):
        for name, amount in counters.sums.items():
            column = columns.setdefault(name, [])
            if len(column) < place:
                column += [None] * (place - len(column))
            column.append(amount if type(amount) is int else round(amount, _DECIMALS))
    table: dict[str, Any] = {"second": second, "source": source.value, "owner": owner, "kind": kind}
    table.update(zip(_NAME_COLUMNS[kind], zip(*names, strict=True), strict=True))
    table["sums"] = dict(sorted(columns.items()))
    if any(examples := [counters.examples for counters in counter_sets]):
        table["examples"] = examples
    if any(quotas := [counters.quotas for counters in counter_sets]):
        table["quotas"] = quotas
    if any(spreads := [counters.spread for counters in counter_sets]):
        table["spreads"] = spreads
    return table


def count_rows(table: Any) -> int:
    headings = _NAME_COLUMNS.get(table["kind"])
    return len(table[headings[0]]) if headings else 0


def read_table(table: Any) -> list[Row]:
    """The rows of a table that a sender wrote. A table of a kind that this version does not know has no rows."""
    kind, rows = table["kind"], count_rows(table)
    if kind not in _NAME_COLUMNS:
        return []
    second, owner = int(read_number(table["second"])), tuple(_column(table, "owner", 3))
    source = Source(table["source"])
    names = zip(*[_column(table, heading, rows) for heading in _NAME_COLUMNS[kind]], strict=True)
    keys = [_keys.get((kind, owner, own)) or _series_key(kind, owner, own) for own in names]
    read = [
        Row(second, source, key, CounterSet(counted, [], (), spread))
        for key, counted, spread in zip(keys, _read_sums(table["sums"], rows), _read_spreads(table, rows), strict=True)
    ]
    for row, examples in zip(read, table.get("examples", ()), strict=False):
        row.counters.examples += map(read_name, examples[:MAX_EXAMPLES])
    for row, quotas in zip(read, table.get("quotas", ()), strict=False):
        row.counters.quotas = tuple(map(_read_quota, quotas[: MAX_ACCOUNTS * MAX_QUOTAS]))
    return read


def _read_spreads(table: Any, rows: int) -> Sequence[Sequence[int]]:
    if "spreads" not in table:
        return [()] * rows
    spreads: list[list[int]] = table["spreads"]
    parts = list(chain.from_iterable(spreads))
    if not (
        len(spreads) == rows
        and {list}.issuperset(map(type, spreads))
        and {int}.issuperset(map(type, parts))
        and 0 <= min(parts, default=0) <= sum(parts) < _MAX_NUMBER
        and all(len(spread) <= MAX_SPREAD and spread[-1] for spread in spreads if spread)
    ):
        raise ValueError(f"each row's spread must be a list of up to {MAX_SPREAD} counts, with the last above 0")
    return spreads


def _read_quota(cells: Any) -> QuotaReading:
    account, name, limit, remaining, reset, replies, *_ = cells
    if not 0 <= read_number(remaining) <= read_number(limit) or not limit:
        raise ValueError(f"a quota needs a limit above 0 and a remainder within it, not {remaining} of {limit}")
    reset = None if reset is None else read_number(reset)
    return QuotaReading(read_name(account), read_name(name), limit, remaining, reset, read_number(replies))


def _column(table: Any, heading: str, length: int) -> list[Any]:
    column = table[heading]
    if not isinstance(column, list) or len(column) != length:
        raise ValueError(f"{heading!r} must be a list of {length} names, not {column!r:.40}")
    return column


def _read_sums(columns: Any, rows: int) -> list[dict[str, float]]:
    if not columns.keys() <= sums.KNOWN:
        columns = {name: column for name, column in columns.items() if name in sums.KNOWN}
    _check_amounts(list(chain.from_iterable(columns.values())))
    counted: list[dict[str, float]] = [{} for _ in range(rows)]
    for name, column in columns.items():
        if len(column) > rows:
            raise ValueError(f"the sum {name!r} has more values than its table has rows")
        for place, amount in enumerate(column):
            if amount is not None:
                counted[place][name] = amount
    return counted


def _check_amounts(cells: Sequence[Any]) -> None:
    """Raise ValueError for a cell that is no valid amount. Cells are checked one by one only if a quick test fails."""
    amounts = list(filter(None, cells))
    if not (_CELLS.issuperset(map(type, cells)) and min(amounts, default=0) >= 0 and sum(amounts) < _MAX_NUMBER):
        for cell in cells:
            if cell is not None:
                read_number(cell)


def _series_key(kind: str, owner: _Names, own: _Names) -> SeriesKey:
    owner, own = tuple(map(read_name, owner)), tuple(map(read_name, own))
    environment, site, service, name, detail = owner + own[:2]
    key: SeriesKey
    if kind == "route":
        key = Route(environment, site, service, name, detail)
    else:
        edge = Edge(environment, site, service, name, detail)
        key = Fanout(edge, own[2]) if kind == "fanout" else edge
    return _keys.put((kind, owner, own), key)  # It is cached under its clean names, because those are short.


def read_name(value: Any) -> str:
    """Check and clean a name that a sender wrote."""
    if not isinstance(value, str):
        raise ValueError(f"a name must be text, not {value!r:.40}")
    return clean_name(value)


def read_number(value: Any) -> float:
    """Check a number that a sender wrote."""
    if type(value) not in (int, float) or not 0 <= value < _MAX_NUMBER:
        raise ValueError(f"expected a number of zero or more, not {value!r:.40}")
    number: float = value
    return number
