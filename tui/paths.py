"""Paths as people read them."""

from pathlib import Path


def short(path: Path) -> str:
    """Relative to the working folder or the home folder, where it lies under one."""
    path = path.absolute()
    if path.is_relative_to(Path.cwd()) and path != Path.cwd():
        return str(path.relative_to(Path.cwd()))
    if path.is_relative_to(Path.home()):
        return str("~" / path.relative_to(Path.home()))
    return str(path)
