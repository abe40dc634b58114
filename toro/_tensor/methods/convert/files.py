"""One tensor on disk."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from toro._core.devices import DeviceLike
from toro._storage.aliases import PathLike, Source
from toro._storage.loading import load_one
from toro._storage.saving import save_tree
from toro._tensor.base import Base, wrap_one

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Files(Base):
    """Saving and loading one tensor."""

    __slots__ = ()

    def save(
        self, path: PathLike, metadata: Mapping[str, str] | None = None, *, fortran_order: bool = False
    ) -> Tensor:
        """Write the values to `path`, in the format of its suffix, and return `self`. See `toro.save`."""
        save_tree(self.raw, path, metadata, fortran_order=fortran_order)
        return self  # type: ignore[return-value]

    @staticmethod
    def load(source: Source, key: str | None = None, device: DeviceLike | None = None) -> Tensor:
        """Read the one tensor in `source`, or the one called `key`. See `toro.load`."""
        return wrap_one(load_one(source, key, device))
