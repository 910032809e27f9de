"""A bucket on the Hub. Writes to it are not commits, so every node can send in every round."""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from huggingface_hub import BucketFile, HfApi, constants
from huggingface_hub.errors import BucketNotFoundError, HfHubHTTPError

from swarm.errors import SwarmError
from swarm.stores.hub_repo import hub_call
from swarm.stores.paths import check_paths, folder_prefix
from swarm.stores.protocol import NoBucket
from swarm.stores.watched import note_progress
from swarm.stores.xet import with_xet

_SUFFIX, _LONGEST_NAME = "-updates", 96
_NOTE = {"swarmtrain.txt": b"The updates of a swarmtrain run wait here until they are merged into its model repo.\n"}


class HubBucket:
    """The `Bucket` protocol on a bucket of the Hub."""

    def __init__(self, bucket_id: str, *, is_public: bool = False, most_listed: int | None = None) -> None:
        self._id, self._is_public, self._most_listed = bucket_id, is_public, most_listed
        self.address = f"hf://buckets/{self._id}"
        self._api = HfApi(library_name="swarmtrain")
        self._listed: dict[str, BucketFile] = {}  # a download of one of these needs no API call

    def prepare(self) -> None:
        if constants.HF_HUB_DISABLE_XET:
            raise SwarmError("Buckets move files by Xet, and HF_HUB_DISABLE_XET is set. Unset it to use one.")
        with self._call(writes=True) as token:
            try:
                self._api.create_bucket(self._id, private=not self._is_public, exist_ok=True, token=token)
            except HfHubHTTPError as error:
                if (status := error.response.status_code) in (401, 402, 403, 404):
                    raise SwarmError(f"This token cannot make or use {self.address} (HTTP {status}).") from None
                raise
        self.put(_NOTE)  # the call above also succeeds for one who can only read it

    def get_each(self, paths: Sequence[str]) -> Iterator[bytes | None]:
        check_paths(paths)
        listed, self._listed = self._listed, {}  # a second try asks again, in case a file has gone
        with self._call() as token:
            if unknown := [path for path in paths if path not in listed]:
                listed |= {file.path: file for file in self._api.get_bucket_paths_info(self._id, unknown, token=token)}
            scratch = tempfile.TemporaryDirectory(prefix="swarm-download-")
            targets = {path: Path(scratch.name, str(index)) for index, path in enumerate(paths) if path in listed}
            files: list[tuple[str | BucketFile, str | Path]] = [(listed[path], to) for path, to in targets.items()]
            try:
                with_xet(lambda: self._api.download_bucket_files(self._id, files, token=token), note_progress)
            except BaseException:
                scratch.cleanup()
                raise
        self._listed = {path: file for path, file in listed.items() if path not in targets}
        return _read_each(scratch, [targets.get(path) for path in paths])

    def list(self, folder: str) -> dict[str, int]:
        prefix = folder_prefix(folder)
        with self._call() as token:
            entries = self._api.list_bucket_tree(self._id, prefix, recursive=True, token=token)
            entries = islice(entries, self._most_listed)
            self._listed = {entry.path: entry for entry in entries if isinstance(entry, BucketFile)}
        return {path: entry.size for path, entry in self._listed.items()}

    def put(self, files: Mapping[str, bytes]) -> None:
        check_paths(files)
        with self._call(writes=True) as token:
            with_xet(
                lambda: self._api.batch_bucket_files(
                    self._id, add=[(content, path) for path, content in files.items()], token=token
                ),
                note_progress,
            )

    def delete(self, paths: Collection[str]) -> None:
        check_paths(paths)
        with self._call(writes=True) as token:
            self._api.batch_bucket_files(self._id, delete=sorted(paths), token=token)

    @contextmanager
    def _call(self, *, writes: bool = False) -> Iterator[str | bool]:
        with hub_call(self.address, self._api.endpoint, writes=writes) as token:
            try:
                yield token
            except BucketNotFoundError:
                raise NoBucket(f"{self.address} does not exist, or your token cannot see it.") from None


def bucket_beside(repo_id: str) -> HubBucket:
    owner, name = repo_id.split("/")
    return HubBucket(f"{owner}/{name[: _LONGEST_NAME - len(_SUFFIX)].rstrip('-.')}{_SUFFIX}")


def _read_each(scratch: tempfile.TemporaryDirectory[str], files: Sequence[Path | None]) -> Iterator[bytes | None]:
    with scratch:
        for file in files:
            yield file.read_bytes() if file else None
