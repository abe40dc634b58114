"""Methods that stand for a function of a layer above. This file alone imports upward, inside its methods."""

from __future__ import annotations

from toro._tensor.base import Base


class Shorthand(Base):
    """Transforms and custom gradients as links in a chain."""

    __slots__ = ()
