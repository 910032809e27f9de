"""A store in a local or network folder. Files are written in a scratch folder, then linked or renamed into place."""

import errno
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from swarm.errors import SwarmError
from swarm.files import PARTIAL_SUFFIX, explained_write, flush_to_disk, partial_beside, user_path
from swarm.stores.paths import PUBLICATION, SCRATCH, check_paths, folder_prefix, is_bookkeeping
from swarm.stores.protocol import StoreUnavailable
from swarm.stores.publication import Publication

POLL_SECONDS = 0.25
LOCK_SECONDS = 60.0
ABANDONED_AFTER_SECONDS = 3600.0
PLACING_ATTEMPTS = 100
NETWORK_ERRORS = frozenset(
    {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETUNREACH}
)
NO_HARD_LINKS = frozenset({errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK})
NO_SUCH_FILE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class FolderStore:
    def __init__(self, address: str) -> None:
        self.address = address
        self._root = user_path(address).absolute()
        self._scratch = self._root / SCRATCH

    def shortest_round(self, nodes: int) -> float:
        return 0.0

    def poll_seconds(self, nodes: int) -> float:
        return POLL_SECONDS

    def prepare(self) -> None:
        # Better to learn that links do not work now than after the data has been copied.
        probe = partial_beside(self._scratch / "probe")
        with self._writing(self._root):
            self._write(probe, b"", self._link)
            probe.unlink(missing_ok=True)

    def get(self, path: str) -> bytes | None:
        check_paths([path])
        return self._read(path)

    def list(self, folder: str) -> dict[str, int]:
        prefix = folder_prefix(folder)
        with self._reading(self._root / prefix):
            return dict(sorted(self._sizes_under(prefix)))

    def put(self, files: Mapping[str, bytes]) -> None:
        check_paths(files)
        for path, content in files.items():
            self._replace(path, content)

    def delete(self, paths: Collection[str]) -> None:
        check_paths(paths)
        for path in paths:
            with self._writing(self._root / path), suppress(*NO_SUCH_FILE):
                (self._root / path).unlink()
            # rmdir refuses a folder that has gained a file, and a writer that loses its folder makes it again.
            with suppress(OSError):
                for parent in Path(path).parents[:-1]:
                    (self._root / parent).rmdir()

    def create(
        self, path: str, content: bytes, *, needs: Mapping[str, bytes] | None = None, retires: Collection[str] = ()
    ) -> bool:
        check_paths([path, *(needs or {}), *retires])
        held = self._read(path)
        if held is None:
            self.put(needs or {})
            try:
                with self._writing(self._root / path):
                    self._write(self._root / path, content, self._link)
                held = content
            except SwarmError:
                # Either another creator was first, or the link was made and the file server's reply was lost.
                held = self._read(path)
                if held is None:
                    raise
        if held != content:
            return False
        with suppress(SwarmError):
            self.delete(retires)
        return True

    def publish(self, version: int, files: Mapping[str, bytes]) -> None:
        check_paths(files)
        with self._publishing():
            publication = self._publication()
            if publication.supersedes(version):
                return
            self._replace(PUBLICATION, publication.starting(version).encode())
            self.put(files)
            self._replace(PUBLICATION, publication.finishing(version).encode())

    def published(self) -> int | None:
        return self._publication().finished

    def _publication(self) -> Publication:
        return Publication.parse(self._read(PUBLICATION), self.address)

    @contextmanager
    def _publishing(self) -> Iterator[None]:
        """The system frees this lock when its holder dies."""
        with self._writing(self._root / PUBLICATION):
            _make_folder(self._scratch)
            try:
                lock = FileLock(self._scratch / "publish.lock").acquire(timeout=LOCK_SECONDS)
            except Timeout as error:
                raise StoreUnavailable(f"Another node is still publishing to {self.address}. Try again.") from error
        with lock:
            yield

    def _read(self, path: str) -> bytes | None:
        with self._reading(self._root / path):
            try:
                return (self._root / path).read_bytes()
            except NO_SUCH_FILE:
                self._check_root()
                return None

    def _sizes_under(self, prefix: str) -> Iterator[tuple[str, int]]:
        try:
            entries = tuple(os.scandir(self._root / prefix))
        except NO_SUCH_FILE:
            self._check_root()
            return
        for entry in entries:
            path = prefix + entry.name
            if is_bookkeeping(path) or (entry.name.startswith(".") and entry.name.endswith(PARTIAL_SUFFIX)):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from self._sizes_under(f"{path}/")
            elif entry.is_file():
                with suppress(FileNotFoundError):
                    yield path, entry.stat().st_size

    def _replace(self, path: str, content: bytes) -> None:
        with self._writing(self._root / path):
            self._write(self._root / path, content, os.replace)

    def _write(self, target: Path, content: bytes, place: Callable[[Path, Path], None]) -> None:
        _make_folder(self._scratch)
        partial = partial_beside(self._scratch / str(os.getpid()))
        try:
            partial.write_bytes(content)
            flush_to_disk(partial)
            self._remove_abandoned(now=partial.stat().st_mtime)
            for attempts_left in reversed(range(PLACING_ATTEMPTS)):
                try:
                    _make_folder(target.parent)
                    place(partial, target)
                    break
                except FileNotFoundError:
                    if not attempts_left or not partial.exists():
                        raise StoreUnavailable(f"{target} was removed while being written. Try again.") from None
            with suppress(FileNotFoundError):
                flush_to_disk(target.parent)
        finally:
            partial.unlink(missing_ok=True)

    def _link(self, partial: Path, target: Path) -> None:
        try:
            os.link(partial, target)
        except OSError as error:
            if error.errno in NO_HARD_LINKS:
                raise SwarmError(
                    f"The file system of {self.address} has no hard links, which a folder store needs. "
                    "Use a folder on a local disk or on NFS, or an hf:// or s3:// store."
                ) from error
            raise

    def _remove_abandoned(self, now: float) -> None:
        """`now` is the date of a file just written, so it comes from the same clock as the other files' dates."""
        for partial in self._scratch.glob(f".*{PARTIAL_SUFFIX}"):
            with suppress(OSError):
                if now - partial.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                    partial.unlink()

    def _check_root(self) -> None:
        for folder in (self._root, *self._root.parents):
            if folder.is_dir():
                return
            if folder.is_file():
                raise SwarmError(f"{folder} is a file, not a folder. Choose another place for the run.")

    def _raise_if_unreachable(self, error: OSError) -> None:
        if error.errno in NETWORK_ERRORS:
            raise StoreUnavailable(
                f"Cannot reach {self.address}: {error.strerror}. If this lasts, check its disk or file server."
            ) from error

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._raise_if_unreachable(error)
            raise SwarmError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        with explained_write(path):
            try:
                yield
            except OSError as error:
                self._raise_if_unreachable(error)
                self._check_root()
                raise


def _make_folder(folder: Path) -> None:
    """Unlike `mkdir(parents=True)`, the new folders survive a power cut, and losing one to a delete is harmless."""
    if folder.is_dir():
        return
    _make_folder(folder.parent)
    with suppress(FileExistsError):
        folder.mkdir()
    flush_to_disk(folder.parent)
