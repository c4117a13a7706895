"""Reading and atomic writing of a checkpoint file, which belongs to exactly one job."""

import contextlib
import os
import re
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from . import record
from .identity import JobFingerprint
from .migrations import MIGRATIONS
from .record import Progress

FORMAT_VERSION = 4
_FORMAT_NAME = "angd-jax checkpoint"
_MIN_SAVE_INTERVAL_SECONDS = 1.0
# The interval between saves is at least this multiple of the duration of the last save.
_SAVE_INTERVAL_FACTOR = 20
# A scheme has two or more characters, unlike a Windows drive. `Path` reduces its "://" to ":/".
_URL_PATTERN = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:[/\\]")
_REPLACE_RETRY_SECONDS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


class Checkpoint:
    """The checkpoint file at `path`, which need not exist yet. Call `claim` before `load` or `save`.

    With several hosts, each has its own file, with the suffix ".host<index>".
    """

    fingerprint: JobFingerprint

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, got {path!r}")
        if _URL_PATTERN.match(os.fspath(path)):
            raise ValueError(
                f"checkpoint must be a local path, but {os.fspath(path)!r} is a URL. Mount the storage, or "
                "save to a local file and copy it."
            )
        self.path = Path(path).expanduser().resolve()
        if jax.process_count() > 1:
            self.path = self.path.with_name(f"{self.path.name}.host{jax.process_index()}")
        self._next_save_time = 0.0
        self._file_signature: Any = None  # Of the file that this process last read or wrote.
        self._entries = self._read_entries()
        self.supports_band_overlaps = not self._entries or "supports_band_overlaps" in self._entries
        """False for a legacy file, whose runs ignore the task's `band_overlaps` at their start."""

    @property
    def method(self) -> str | None:
        """The simulation method of the stored runs, or None for a new file."""
        method = str(self._entries.get("settings/method"))
        return method if method in ("explicit", "reduced") else None

    @property
    def is_save_due(self) -> bool:
        """Whether the interval that `measure_save_duration` set has elapsed."""
        return time.monotonic() >= self._next_save_time

    def claim(self, fingerprint: JobFingerprint) -> None:
        """Assign the file to the job with this `fingerprint`, or raise ValueError if it belongs to another.

        A new file is written immediately, so that an unwritable path fails before any computation.
        """
        self.fingerprint = fingerprint
        if self._entries:
            self._require_same_job(self._entries)
        else:
            with self.measure_save_duration():
                self.save(Progress())

    def load(self, create_template: Callable[[int, int], Progress]) -> Progress:
        """Return the stored progress. See `record.deserialize_progress` for `create_template`."""
        entries = self._entries
        self._entries = {}
        try:
            return record.deserialize_progress(entries, create_template) if entries else Progress()
        except KeyError as error:
            raise self._create_error(
                f"is damaged: its entry {error} is missing or has the wrong shape"
            ) from error

    @contextlib.contextmanager
    def measure_save_duration(self) -> Iterator[None]:
        """Time a save, including its device-to-host copy, and set the time of the next save accordingly."""
        start_time = time.monotonic()
        yield
        end_time = time.monotonic()
        interval = max(_MIN_SAVE_INTERVAL_SECONDS, _SAVE_INTERVAL_FACTOR * (end_time - start_time))
        self._next_save_time = end_time + interval

    def save(self, progress: Progress) -> None:
        """Replace the file atomically, so that it remains valid if the process is killed at any point."""
        entries: dict[str, Any] = {"format": _FORMAT_NAME, "version": FORMAT_VERSION}
        entries |= {"supports_band_overlaps": True} if self.supports_band_overlaps else {}
        entries |= self.fingerprint.to_entries() | record.serialize_progress(progress)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=f".{self.path.name}.", dir=self.path.parent) as directory:
                temporary_path = Path(directory) / "draft"
                with temporary_path.open("wb") as file:
                    np.savez(file, allow_pickle=False, **entries)
                    file.flush()
                    os.fsync(file.fileno())
                # On Windows, `replace` fails while a virus scanner or another reader has the file open.
                for delay in _REPLACE_RETRY_SECONDS:
                    with contextlib.suppress(PermissionError):
                        return self._replace_file(temporary_path, entries)
                    time.sleep(delay)
                self._replace_file(temporary_path, entries)
        except OSError as error:
            raise OSError(f"checkpoint {self.path} cannot be written: {error}") from error

    def _replace_file(self, temporary_path: Path, entries: record.Entries) -> None:
        """Rename `temporary_path`, which contains `entries`, to `path`, unless another process is ahead."""
        if not self._is_other_process_ahead(entries):
            signature = _get_file_signature(temporary_path)
            temporary_path.replace(self.path)
            self._file_signature = signature

    def _is_other_process_ahead(self, entries: record.Entries) -> bool:
        """Return True if another process has saved at least as much progress on this job as `entries`.

        Raises:
            ValueError: If another process has saved a different job.
        """
        while _get_file_signature(self.path) not in (None, self._file_signature):
            stored_entries = self._read_entries()
            self._require_same_job(stored_entries)
            if record.get_progress_counts(stored_entries) >= record.get_progress_counts(entries):
                self._file_signature = None  # Makes the next save read the file again.
                return True
        return False

    def _require_same_job(self, entries: record.Entries) -> None:
        """Raise a ValueError if the stored `entries` are for another task, rule or options of `simulate`."""
        if differences := self.fingerprint.find_differences(entries):
            raise self._create_error(
                f"was made with other settings (they differ in {', '.join(differences)})"
            )

    def _read_entries(self) -> dict[str, np.ndarray]:
        """Return the file's entries, migrated to `FORMAT_VERSION`, or {} if the file does not exist."""
        self._file_signature = _get_file_signature(self.path)
        entries = {}
        if self._file_signature is None:
            return entries
        try:
            with zipfile.ZipFile(self.path) as archive:
                for name in archive.namelist():
                    with archive.open(name) as file:
                        entries[name.removesuffix(".npy")] = np.lib.format.read_array(
                            file, allow_pickle=False
                        )
                        file.read()  # zipfile verifies an entry's checksum only at its end.
            version = int(entries["version"]) if str(entries.get("format")) == _FORMAT_NAME else None
            for old_version in range(version or FORMAT_VERSION, FORMAT_VERSION):
                entries = MIGRATIONS[old_version](entries)
        # A damaged archive can raise any of a dozen exception types.
        except Exception as error:
            raise self._create_error(f"is damaged, or is not a checkpoint ({error})") from error
        if version is None:
            raise self._create_error("is not an angd-jax checkpoint")
        if version > FORMAT_VERSION:
            raise self._create_error(f"has format version {version}, which needs a later angd-jax")
        return entries

    def _create_error(self, problem: str) -> ValueError:
        return ValueError(
            f"checkpoint {self.path} {problem}. The file was not modified: move it, or pass another path."
        )


def _get_file_signature(path: Path) -> tuple[int, ...] | None:
    """Return (inode, modification time, size), which changes on replacement, or None for a missing file."""
    stat = path.stat() if path.exists() else None
    return stat and (stat.st_ino, stat.st_mtime_ns, stat.st_size)
