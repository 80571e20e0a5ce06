"""Keeps count of everything that reading leaves out, so that nothing is dropped silently."""

from collections import Counter, defaultdict

_PLACES_SHOWN = 3
_COLUMNS_COUNTED = 1000


class Omissions:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._places: defaultdict[str, list[str]] = defaultdict(list)
        self._columns: set[str] = set()

    def add(self, what: str, place: str) -> None:
        self._counts[what] += 1
        if self._counts[what] <= _PLACES_SHOWN:
            self._places[what].append(place)

    def add_columns(self, columns: list[str], file: str) -> None:
        """Each name counts once, however many rows and files have it."""
        for column in columns:
            if column not in self._columns and len(self._columns) < _COLUMNS_COUNTED:
                self._columns.add(column)
                self.add("unused columns", f"{column[:40]!r} in {file}")

    def sentences(self) -> list[str]:
        return [
            f"Skipped {what} ({count:,}): {'; '.join(self._places[what])}"
            + ("; …" if count > _PLACES_SHOWN else "")
            for what, count in self._counts.items()
        ]
