"""Keeps the headers of the latest replies, so that quotas are read once a second and not on every reply."""

from collections.abc import Iterator
from typing import Any

from stormwatch.core.keys import Edge
from stormwatch.core.semantics.quotas import QuotaReading, merge_readings, read_quotas

MAX_ACCOUNTS = 8
"""In one second, only this many credentials are followed on an edge. An app may have one for each of its users."""

_MAX_WAITING = 8192


class QuotaSampler:
    """The last reply of each second, for each edge and credential. Any thread may call `note` without a lock."""

    def __init__(self) -> None:
        # For a second and an edge, each credential's latest headers and its number of replies.
        self._waiting: dict[tuple[int, Edge], dict[str | bytes, tuple[Any, int]]] = {}

    def note(self, second: int, edge: Edge, headers: Any, credential: str | bytes = "") -> None:
        """Keep a reply's headers, which may be of any class that has `items()`."""
        if (latest := self._waiting.get((second, edge))) is None:
            latest = self._waiting.setdefault((second, edge), {})
            if len(self._waiting) > _MAX_WAITING:
                for old in list(self._waiting)[: _MAX_WAITING // 2]:
                    self._waiting.pop(old, None)
        if before := latest.get(credential):
            latest[credential] = (headers, before[1] + 1)
        elif len(latest) < MAX_ACCOUNTS:
            latest[credential] = (headers, 1)

    def take(self, but_for: int | None = None) -> Iterator[tuple[int, Edge, tuple[QuotaReading, ...]]]:
        """Read and forget the replies of every second, or of all but one."""
        for second, edge in self._waiting.copy():
            latest = {} if second == but_for else self._waiting.pop((second, edge), {}).copy()
            if readings := merge_readings(*(_read(*reply, key, second) for key, reply in latest.items())):
                yield second, edge, readings


def _read(headers: Any, replies: int, credential: str | bytes, second: int) -> list[QuotaReading]:
    try:
        text = credential.decode("latin-1") if isinstance(credential, bytes) else str(credential)
        return [reading._replace(replies=replies) for reading in read_quotas(headers.items(), text, second)]
    except Exception:  # The headers belong to the app, which may be changing them. That must not lose the counts.
        return []
