"""Puts requests in time order, on disk, since a client's retry may be in another server's file or on any line."""

import io
import math
import tempfile
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise

import polars as pl

from stormwatch.logs.repeats import FAILED

_SAMPLED = 1000  # The time of one request in this many is kept, to cut the whole into parts of a like size.
_SAMPLES_TOGETHER = 100


class FrameFile:
    """A list of frames that is kept in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: list[tuple[int, int]] = []  # The offset and length of each frame.

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return map(self.read, range(len(self._places)))

    def add(self, frame: pl.DataFrame) -> None:
        """Add a frame. All must be added before any is read."""
        # Each batch has enums of its own, which could not be joined with those of another.
        packed = frame.cast({pl.selectors.enum(): pl.String}).write_ipc(None, compression="lz4").getvalue()
        self._places.append((self._file.tell(), self._file.write(packed)))

    def read(self, index: int) -> pl.DataFrame:
        offset, length = self._places[index]
        self._file.seek(offset)
        return pl.read_ipc(io.BytesIO(self._file.read(length)))

    def close(self) -> None:
        self._file.close()


class RequestBacklog:
    """A temporary file of requests, which takes them in any order and gives them back by their column `at`."""

    def __init__(self) -> None:
        self._file = FrameFile()
        self._batches: list[tuple[int, int]] = []  # The first and last time of each batch in the file.
        self._times: list[int] = []

    def add(self, requests: pl.DataFrame) -> None:
        self._file.add(requests)
        at = requests["at"].sort()
        self._batches.append((at[0], at[-1]))
        self._times += at.gather_every(_SAMPLED).to_list()

    def in_order(self) -> Iterator[pl.DataFrame]:
        """Yield all the requests in parts, earliest first. Call it once."""
        with closing(self._file):
            for start, end in pairwise([*sorted(set(sorted(self._times)[::_SAMPLES_TOGETHER])), math.inf]):
                parts = [
                    self._file.read(index).filter(pl.col("at") >= start, pl.col("at") < end)
                    for index, (first, last) in enumerate(self._batches)
                    if first < end and last >= start
                ]
                # Two servers may log one request in the same second. A client stops at a success, so that came last.
                ends_well = ~FAILED.last().over("key", "at")
                merged = pl.concat((part.with_columns(ends_well=ends_well) for part in parts), how="diagonal_relaxed")
                yield merged.sort("at", "ends_well", maintain_order=True)
