"""Filters a list by what was typed in its search box, and cuts it into pages."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from stormwatch.core.phrases import edge_name
from stormwatch.detect.report import Document

PAGE_SIZE = 50
_MOST_SCANNED = 2000
_T = TypeVar("_T")


class ListPage(NamedTuple, Generic[_T]):
    """One page of a list. Pages and rows are numbered from 1."""

    rows: list[_T]
    number: int
    pages: int
    first: int
    total: int


class ScannedPage(NamedTuple):
    """One page of a stored list that is too long to count. `older` is where the next page starts, if there is one."""

    rows: list[Document]
    older: int | None


def search(documents: list[_T], query: str, shown: Callable[[Any], str] = edge_name) -> list[_T]:
    """Return the documents whose shown text contains every word of the query.

    Those that have each as a whole word come first, so that `api-1` is not lost among `api-10` to `api-199`.
    """
    if not (words := set(_words(query))):
        return documents
    found = [each for each in documents if all(map(shown(each).casefold().__contains__, words))]
    return sorted(found, key=lambda each: not words.issubset(_words(shown(each))))


def matches(text: str, query: str) -> bool:
    text = text.casefold()
    return all(word in text for word in _words(query))


def page_of(documents: list[_T], number: int) -> ListPage[_T]:
    """Return the page with this number, or the last one if the list has become shorter."""
    pages = max(math.ceil(len(documents) / PAGE_SIZE), 1)
    number = min(number, pages)
    start = (number - 1) * PAGE_SIZE
    return ListPage(documents[start : start + PAGE_SIZE], number, pages, start + 1, len(documents))


def scan(load: Callable[[int, int], Sequence[_T]], keep: Callable[[_T], Document | None], skip: int) -> ScannedPage:
    """Fill a page with what `keep` returns for stored items. `load` takes a limit and a number of items to skip.

    A page that refreshes itself must not read a whole table each time, so a rare match may be on a later page.
    """
    rows: list[Document] = []
    for index, item in enumerate(_loaded(load, skip)):
        if index == _MOST_SCANNED:
            return ScannedPage(rows, skip + index)
        if (row := keep(item)) is not None:
            if len(rows) == PAGE_SIZE:
                return ScannedPage(rows, skip + index)
            rows.append(row)
    return ScannedPage(rows, None)


def _loaded(load: Callable[[int, int], Sequence[_T]], skip: int) -> Iterable[_T]:
    """Yield one page and one more item, which is enough unless there is a filter, and only then load the rest."""
    yield from (first := load(PAGE_SIZE + 1, skip))
    if len(first) > PAGE_SIZE:
        yield from load(_MOST_SCANNED - PAGE_SIZE, skip + len(first))


def _words(text: str) -> list[str]:
    """Split a name at its spaces, and at the arrow and the brackets that only some screens put in it."""
    for separator in ("→", "->", "(", ")"):
        text = text.replace(separator, " ")
    return text.casefold().split()
