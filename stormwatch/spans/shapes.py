"""Caches what spans mean. An app makes the same few kinds of span again and again, so each is read only once."""

from collections.abc import Callable, Iterable
from operator import itemgetter
from sys import getsizeof
from typing import Any, Generic, TypeVar

from stormwatch.spans.span import Attributes

MAX_BYTES = 2 << 20
_OVERHEAD = 400  # The bytes that an entry takes besides its key.

T = TypeVar("T")
_Picker = Callable[[Attributes], Any]


class ShapeCache(Generic[T]):
    """A cache of `read(attributes, name, library)`, for spans that have the same shape.

    A span's shape is its name, its library and its `steady` attributes. `read` is shown only those, so it cannot depend
    on an attribute that changes with each request, such as a URL. Attributes can be of any size, so the limit is in
    bytes, and the cache is emptied when it is reached.
    """

    def __init__(
        self,
        steady: Iterable[str],
        read: Callable[[Attributes, str, str], T],
        is_noted: Callable[[str], bool] = lambda name: False,
    ) -> None:
        """`read` is also shown the names that pass `is_noted`, with None for their values."""
        self._is_noted = is_noted
        self._steady = frozenset(steady)
        self._read = read
        self._pickers: dict[tuple[str, ...], _Picker] = {}  # Each picks the steady values from one set of names.
        self._meanings: dict[tuple[_Picker, Any, str, str], T] = {}
        self._bytes = 0

    def of(self, attributes: Attributes, name: str = "", library: str = "") -> T:
        try:
            pick = self._pickers[tuple(attributes)]
            return self._meanings[pick, pick(attributes), name, library]
        except (KeyError, TypeError):
            pass
        return self._learn(attributes, name, library)

    def _learn(self, attributes: Attributes, name: str, library: str) -> T:
        steady = {key: value for key, value in attributes.items() if key in self._steady}
        names = tuple(attributes)
        meaning = self._read(dict.fromkeys(filter(self._is_noted, names)) | steady, name, library)
        if (pick := self._pickers.get(names)) is None:
            pick = self._pickers[names] = itemgetter(*steady) if steady else lambda _: None
            self._bytes += _size(names) + _OVERHEAD
        key = (pick, pick(attributes), name, library)
        try:
            self._meanings[key] = meaning
            self._bytes += _size(key) + _OVERHEAD
        except TypeError:  # A value is a list or a mapping, so this shape is read each time.
            pass
        if self._bytes > MAX_BYTES:
            self._pickers, self._meanings, self._bytes = {}, {}, 0
        return meaning


def _size(value: object) -> int:
    return getsizeof(value) + (sum(map(_size, value)) if isinstance(value, tuple) else 0)
