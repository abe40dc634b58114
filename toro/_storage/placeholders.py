"""What stands for an object in a file that could be built only by running its code."""

from __future__ import annotations

from toro._core.messages import printable
from toro._storage.failures import Unsavable


class Placeholder:
    """An object in a `.pt` file whose class toro neither imports nor runs. It cannot be saved.

    Attributes:
        name: The object's class, such as `"training.Config"`. Nothing else of the object is kept.
    """

    __module__ = "toro"

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<placeholder for {printable(self.name)}>"


def unsavable(name: str, placeholder: Placeholder) -> Unsavable:
    return Unsavable(
        f"{name!r} holds a placeholder for {placeholder.name}, and toro did not load the object itself."
        " Leave it out, such as by choosing the other keys"
    )
