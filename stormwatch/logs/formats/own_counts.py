"""Decides what an unknown program means by its counts of attempts, which their names alone do not say."""

import polars as pl

from stormwatch.logs.events import Memory, bounded, learn
from stormwatch.logs.requests import count, key_of

_ENOUGH_LINES = 5


def first_attempt(fields: pl.DataFrame, memory: Memory) -> pl.Expr:
    """Return the number that each line's service gives to the first attempt of a call: 0 or 1.

    Where attempts count from 0, each 1 follows a 0. So a few stray zeros among many ones prove nothing.
    """
    if "attempt" not in fields:
        return pl.lit(1)
    seen, attempt = bounded(memory, "first_attempts"), count(pl.col("attempt"))
    service = key_of(fields, "service")
    groups = fields.with_columns(key=service).group_by("key").agg(zeros=(attempt == 0).sum(), ones=(attempt == 1).sum())
    for key, zeros, ones in groups.iter_rows():
        before = seen.get(key, (0, 0))
        seen.put(key, [before[0] + zeros, before[1] + ones])
    from_zero = [key for key, (zeros, ones) in seen.items() if 2 * zeros > ones]
    return (~service.is_in(from_zero)).cast(pl.Int32)


def never_varies(fields: pl.DataFrame, retries: pl.Expr, target: pl.Expr, memory: Memory) -> pl.Expr:
    """Return whether each line's count of retries may be a setting, because all calls to its target have had it.

    Each method may have its own setting. A call to any target that had no retries shows that the field is a true count.
    """
    fields = fields.with_columns(target=target)
    if learn(memory, "counts_vary", fields, retries == 0):
        memory.pop("constant_counts", None)
        return pl.lit(False)
    keys = fields.with_columns(key=key_of(fields, "service", "target", "model", "method"))["key"]
    key, seen = pl.lit(keys), bounded(memory, "constant_counts")
    counts = fields.with_columns(key=key, logged=retries).filter(pl.col("logged") >= 0)
    for name, logged, lines in counts.group_by("key", "logged").len().iter_rows():
        first, before = seen.get(name, (logged, 0))
        if first != logged:
            memory.update(counts_vary=True, constant_counts={})
            return pl.lit(False)
        seen.put(name, [logged, before + lines])
    return key.is_in([name for name, (_, lines) in seen.items() if lines >= _ENOUGH_LINES])
