"""Keeps one operator who has a scope from using up a limit that all teams share."""

from collections.abc import Sequence


def has_fair_share(actor: str, holders: Sequence[str], limit: int) -> bool:
    """Whether `actor` holds as many places as are still free. `holders` names the holder of each place in use."""
    return holders.count(actor) >= limit - len(holders)
