"""The few choices that the app remembers."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from mlxgpt.errors import InputError
from mlxgpt.files import read_json, require_format, write_json

_FORMAT = 1
_NAME = "preferences.json"


@dataclass
class Preferences:
    theme: str = ""
    pinned: str = ""  # The absolute path of the run that the others are compared with.

    @classmethod
    def read(cls, home: Path) -> "Preferences":
        """A missing or damaged file gives the defaults; one from a newer version is refused."""
        stored = {}
        with suppress(InputError):
            stored = read_json(home / _NAME)
        require_format(stored.get("format", _FORMAT), _FORMAT, home / _NAME)
        return cls(str(stored.get("theme", "")), str(stored.get("pinned", "")))

    def write(self, home: Path) -> None:
        write_json(home / _NAME, {"format": _FORMAT, **asdict(self)})
