"""One tensor on disk."""

from __future__ import annotations

from toro._tensor.base import Base


class Files(Base):
    """Saving and loading one tensor."""

    __slots__ = ()
