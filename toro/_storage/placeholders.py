"""What stands for an object in a file that could be built only by running its code."""

from __future__ import annotations

from toro._core.messages import printable


class Placeholder:
    """An object of a class that toro neither imports nor runs. It keeps only the name of that class."""

    __module__ = "toro"

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<placeholder for {printable(self.name)}>"
