"""`hf://owner/name[@revision][/file]`, through huggingface_hub's cache, token and offline mode."""

from __future__ import annotations

import errno
import os
import posixpath
import re
import urllib.parse
from dataclasses import dataclass
from typing import Any

from toro._core.errors import ToroError, blend
from toro._storage import folders, index
from toro._storage.blob import Blob, DiskBlob

SCHEME = "hf://"

_ADDRESS = re.compile(
    r"hf://(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<file>.*))?"
)


def _library() -> Any:
    try:
        import huggingface_hub.constants
        import huggingface_hub.errors
    except ImportError as error:
        raise blend(ToroError, ImportError)(
            "hf:// sources need huggingface_hub. Install toro with its `hub` extra,"
            " or run `pip install huggingface_hub`."
        ) from error
    return huggingface_hub


class _RemoteBlob(Blob):
    """A file on the Hub, of which only the bytes that are read get downloaded."""

    def close(self) -> None:
        self._file.close()


@dataclass
class Repository:
    """One revision of a model on the Hub."""

    repo: str
    revision: str | None
    headers_only: bool
    """Whether safetensors files that are not in the cache are read in place."""

    def open_entry(self, file: str) -> tuple[Blob, str]:
        """Open `file`, or the weights in the folder `file`, and say which file that is."""
        errors = _library().errors
        if file.lower().endswith((*folders.SUFFIXES, ".json")):
            guesses = [file, file + index.SUFFIX]
        else:
            guesses = [posixpath.join(file, name) for name in folders.USUAL_NAMES[:2]]
        # Asking by name works offline too, where a repository cannot be listed.
        failures = []
        for guess in guesses:
            try:
                return self.open(guess), guess
            except FileNotFoundError as error:
                failures.append(error)
        if guesses[0] == file:
            raise failures[0]
        if isinstance(failures[0], errors.LocalEntryNotFoundError):
            names = self._cached_files()
            if not any(name.lower().endswith(folders.SUFFIXES) for name in names):
                raise failures[0]
        else:
            names = _library().list_repo_files(self.repo, revision=self.revision)
        if file not in names:
            inside = [posixpath.basename(name) for name in names if posixpath.dirname(name) == file]
            file = posixpath.join(file, folders.choose(inside, self._address(file)))
        return self.open(file), file

    def open(self, file: str) -> Blob:
        hub = _library()
        address = self._address(file)
        try:
            if self.headers_only and file.endswith(".safetensors") and self._needs_download(file):
                remote = hub.HfFileSystem().open(
                    f"{self.repo}/{file}", revision=self.revision, block_size=1 << 16
                )
                return _RemoteBlob(remote, address)
            path = hub.hf_hub_download(self.repo, file, revision=self.revision)
        except hub.errors.LocalEntryNotFoundError as error:
            raise blend(ToroError, hub.errors.LocalEntryNotFoundError)(
                f"{address} is not in the cache, and the Hub cannot be reached or offline mode is on."
            ) from error
        except hub.errors.HFValidationError as error:
            raise blend(ToroError, ValueError)(f"{address} is not a valid address. {error}") from error
        except (hub.errors.EntryNotFoundError, hub.errors.HfHubHTTPError) as error:
            unknown = (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError)
            status = getattr(getattr(error, "response", None), "status_code", 404)
            if status != 404 or isinstance(error, unknown):
                raise
            raise FileNotFoundError(errno.ENOENT, "No such file on the Hub", address) from error
        # Shards come from the commit that their index came from, even if the branch moves on meanwhile.
        commit = re.search(r"snapshots[\\/]([0-9a-f]{40})[\\/]", path)
        self.revision = commit[1] if commit else self.revision
        return DiskBlob(path, address)

    def _needs_download(self, file: str) -> bool:
        hub = _library()
        cached = hub.try_to_load_from_cache(self.repo, file, revision=self.revision)
        return not isinstance(cached, str) and not hub.constants.HF_HUB_OFFLINE

    def _cached_files(self) -> list[str]:
        hub = _library()
        if not os.path.isdir(hub.constants.HF_HUB_CACHE):
            return []
        wanted = self.revision or "main"
        return [
            file.file_path.relative_to(revision.snapshot_path).as_posix()
            for repo in hub.scan_cache_dir(hub.constants.HF_HUB_CACHE).repos
            if repo.repo_id == self.repo and repo.repo_type == "model"
            for revision in repo.revisions
            if wanted in (revision.commit_hash, *revision.refs)
            for file in revision.files
        ]

    def _address(self, file: str) -> str:
        return f"{SCHEME}{self.repo}/{file}".rstrip("/")


def parse(address: str, headers_only: bool) -> tuple[Repository, str]:
    """The repository, and the file or folder in it.

    >>> parse("hf://owner/name@refs/pr/3/unet/w.pt", False)
    (Repository(repo='owner/name', revision='refs/pr/3', headers_only=False), 'unet/w.pt')
    """
    match = _ADDRESS.fullmatch(address)
    if match is None:
        raise blend(ToroError, ValueError)(
            f"{address!r} is not of the form hf://owner/name[@revision][/file]."
        )
    revision = match["revision"] and urllib.parse.unquote(match["revision"])
    return Repository(match["repo"], revision, headers_only), (match["file"] or "").strip("/")
