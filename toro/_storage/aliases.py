"""The type aliases of the public functions. This module imports nothing else of the package."""

from __future__ import annotations

import os
from typing import IO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = str | os.PathLike[str] | IO[bytes]
