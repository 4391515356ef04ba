"""Reads and writes a trial's files in one of Optuna's artifact stores."""

import io
import json
import shutil
import uuid
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

from optuna.artifacts import Boto3ArtifactStore, FileSystemArtifactStore
from optuna.artifacts.exceptions import ArtifactNotFound

from gpusched._model.errors import SetupError, one_line
from gpusched._record.atomic import replacing
from gpusched._study import compat

CHECKPOINT = "checkpoint.tar"


class Artifacts:
    """Stores files under ids that any node can work out."""

    def __init__(self, place: object) -> None:
        """`place` is a folder, s3://BUCKET/PREFIX, or a store."""
        path = place.removeprefix("s3://").partition("/")[2] if isinstance(place, str) else ""
        self._prefix = f"{path.strip('/')}/".lstrip("/")
        try:
            self._store = _open(place)
        except Exception as error:
            raise SetupError(
                f"The artifact store {place} cannot be used: {one_line(error)}"
            ) from None

    def write(self, run: str, number: int, name: str, content: IO[bytes]) -> None:
        """Replaces a file in one step, so that no reader gets a part of it."""
        store, key = self._store, self._key(run, number, name)
        if type(store) is FileSystemArtifactStore:
            _write_to_folder(compat.artifact_folder(store) / key, content)
        elif type(store) is Boto3ArtifactStore:
            _write_to_s3(store, key, content)
        else:
            store.write(key, content)

    def open_checkpoint(self, run: str, number: int) -> IO[bytes] | None:
        """Opens the trial's packed checkpoint. Returns None if the store has none."""
        try:
            reader: IO[bytes] = self._store.open_reader(self._key(run, number, CHECKPOINT))
        except ArtifactNotFound:
            return None
        except Exception as error:
            # S3 also denies access to a missing key, unless the user may list the bucket.
            if not _is_access_denied(error):
                raise
            self._require_read_access(run, number)
            return None
        return reader

    def remove(self, run: str, number: int, name: str) -> None:
        with suppress(ArtifactNotFound):
            self._store.remove(self._key(run, number, name))

    def _require_read_access(self, run: str, number: int) -> None:
        """Reads back a file that is known to exist, and raises the store's error if that fails."""
        name = "access-test"
        self.write(run, number, name, io.BytesIO(name.encode()))
        try:
            with closing(self._store.open_reader(self._key(run, number, name))) as reader:
                reader.read()
        finally:
            with suppress(Exception):  # the user may have no right to delete
                self.remove(run, number, name)

    def _key(self, run: str, number: int, name: str) -> str:
        return self._prefix + _artifact_id(run, number, name)


def listing(run: str, number: int, name: str) -> tuple[str, str]:
    """The trial's attribute by which get_all_artifact_meta and optuna-dashboard find a file."""
    artifact = _artifact_id(run, number, name)
    kind = "application/x-tar" if name == CHECKPOINT else "text/plain"
    meta = {"artifact_id": artifact, "filename": name, "mimetype": kind, "encoding": None}
    return f"artifacts:{artifact}", json.dumps(meta)


def _artifact_id(run: str, number: int, name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"gpusched:{run}/{number}/{name}"))


def _is_access_denied(error: Exception) -> bool:
    """Whether this is boto3's error for a request that S3's permissions forbid."""
    response = getattr(error, "response", None)
    return isinstance(response, dict) and response["Error"]["Code"] in ("AccessDenied", "403")


def _write_to_folder(target: Path, content: IO[bytes]) -> None:
    with replacing(target) as partial, partial.open("wb") as file:
        shutil.copyfileobj(content, file)


def _write_to_s3(store: Boto3ArtifactStore, key: str, content: IO[bytes]) -> None:
    """Uploads in this thread. Python would wait for boto3's own at exit, even if they stall."""
    from boto3.s3.transfer import TransferConfig

    config = TransferConfig(use_threads=False)
    store.client.upload_fileobj(content, store.bucket, key, Config=config)


def _open(place: object) -> Any:
    if isinstance(place, Path):
        place.mkdir(parents=True, exist_ok=True)
        return FileSystemArtifactStore(place)
    if not isinstance(place, str):
        return place
    try:
        import boto3
        from botocore.config import Config
    except ImportError:
        raise ImportError("S3 needs boto3, which the extra `s3` installs") from None
    bucket = place.removeprefix("s3://").partition("/")[0]
    config = Config(connect_timeout=10, retries={"mode": "standard", "total_max_attempts": 2})
    return Boto3ArtifactStore(bucket, boto3.client("s3", config=config))
