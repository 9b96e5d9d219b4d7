"""Output directories, in which only unmodified files that ppap wrote are replaced or deleted."""

import hashlib
import json
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from ..errors import InputError, ResourceError
from . import cache, storage

LEDGER_PREFIX, LOCK_FILE = ".ppap-ledger", ".ppap-lock"
PROGRESS_DIGEST = "-"
"""The digest of a ledger entry that records progress toward a file that does not exist yet."""
WRITER_THREAD_COUNT = 16
"""Each file is synced to disk, and the file system batches concurrent `fsync` calls."""


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class LedgerEntry(NamedTuple):
    """One line of the ledger: the digest, job ID and relative path of a file."""

    digest: str
    job: str
    name: str
    note: str = ""
    """JSON metadata that the job stores with the file."""


@dataclass(frozen=True)
class OutputDirectory:
    """The directory that receives one job's files.

    A hidden ledger records each file's digest before the file is written. This identifies the files that
    ppap wrote and that are unmodified, also after a crash.

    Attributes:
        path: The directory.
        record: The name of the JSON file that is written last and stores `identity` as its `id`.
        identity: A digest of the job's inputs.
    """

    path: Path
    record: str
    identity: str
    overwrite: bool | None = False
    """None if the command has no `overwrite` option."""
    parts: Mapping[str, str] = field(default_factory=dict)
    """The identities of individual files, by name. A larger job reuses files with matching identities."""
    summaries: Collection[str] = ()
    """The names of files that summarize `parts`, which a larger job replaces."""
    _digests: dict[str, tuple[object, str]] = field(default_factory=dict, repr=False, compare=False)

    def _get_job_id(self, name: str) -> str:
        return f"{self.record}:{self.parts.get(name, self.identity)}"

    def _read_ledger(self, progress: bool = False) -> Iterator[LedgerEntry]:
        """Yield the entries of files, or with `progress` those of `write_progress`."""
        for path in self.path.glob(f"{LEDGER_PREFIX}-*"):
            with path.open(encoding="utf-8", errors="replace") as ledger:
                for line in ledger:
                    fields = line.strip().split(" ", 3)
                    if len(fields) >= 3 and (fields[0] == PROGRESS_DIGEST) == progress:
                        yield LedgerEntry(*fields)

    def _append_to_ledger(self, entries: Iterable[LedgerEntry], writer: int) -> None:
        try:
            with (self.path / f"{LEDGER_PREFIX}-{writer}").open("a", encoding="utf-8") as ledger:
                # Each entry starts with a newline, because a crash may have truncated the last line.
                ledger.writelines("\n" + " ".join(entry) for entry in entries)
                ledger.flush()
                os.fsync(ledger.fileno())
        except OSError as error:
            raise ResourceError(
                f"Cannot write to {self.path}: {error.strerror}. Finished work is kept."
            ) from error

    def write_progress(self, counts: Mapping[str, int], writer: int = 0) -> None:
        """Record an increasing counter for each unfinished file, by name. `writer` is the process's rank."""
        entries = [
            LedgerEntry(PROGRESS_DIGEST, self._get_job_id(name), name, str(value))
            for name, value in counts.items()
        ]
        if entries:
            self._append_to_ledger(entries, writer)

    def read_progress(self) -> dict[str, int]:
        """Return the largest counter that this job passed to `write_progress`, by file name."""
        counts: dict[str, int] = {}
        for entry in self._select_job_entries(self._read_ledger(progress=True)):
            if entry.note.isdecimal():
                counts[entry.name] = max(int(entry.note), counts.get(entry.name, 0))
        return counts

    def _hash_file(self, name: str) -> str | None:
        """Return the digest of a regular file within the directory, cached until its status changes."""
        path = self.path / name
        try:
            status = path.stat()
        except (OSError, ValueError):
            return None
        if Path(name).is_absolute() or ".." in Path(name).parts or not S_ISREG(status.st_mode):
            return None
        status_key = hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        if name not in self._digests or self._digests[name][0] != status_key:
            self._digests[name] = status_key, _compute_sha256(path.read_bytes())
        return self._digests[name][1]

    def _find_unmodified_files(self) -> dict[str, list[LedgerEntry]]:
        """Return the ledger entries that match their file's current content, grouped by file name."""
        unmodified: dict[str, list[LedgerEntry]] = {}
        for entry in self._read_ledger():
            if self._hash_file(entry.name) == entry.digest:
                unmodified.setdefault(entry.name, []).append(entry)
        return unmodified

    def _select_job_entries(self, entries: Iterable[LedgerEntry]) -> list[LedgerEntry]:
        return [entry for entry in entries if entry.job == self._get_job_id(entry.name)]

    def list_started_files(self) -> set[str]:
        """Return the names of the files that this job has entered in the ledger."""
        return {entry.name for entry in self._select_job_entries(self._read_ledger())}

    def list_finished_files(self) -> dict[str, LedgerEntry]:
        """Return the ledger entry of each complete, unmodified file of this job, by file name."""
        finished = {}
        for name, entries in self._find_unmodified_files().items():
            if job_entries := self._select_job_entries(entries):
                # A shorter note may have been truncated by a crash.
                finished[name] = max(job_entries, key=lambda entry: len(entry.note))
        return finished

    def read_file(self, entry: LedgerEntry) -> bytes:
        """Return the content of the file of `entry`. Raise `InputError` if it is missing or modified."""
        with suppress(OSError):
            if _compute_sha256(content := (self.path / entry.name).read_bytes()) == entry.digest:
                return content
        raise InputError(f"{self.path / entry.name} was modified or deleted after this result wrote it.")

    def _has_job_record(self) -> bool:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads((self.path / self.record).read_bytes())["id"] == self.identity
        return False

    def _has_ledger(self) -> bool:
        return any(self.path.glob(f"{LEDGER_PREFIX}-*"))

    def _has_visible_files(self) -> bool:
        return any(not path.is_dir() for path in self.path.rglob("[!.]*"))

    def _create_conflict_error(self, contents: str) -> InputError:
        option = "" if self.overwrite is None else ", or pass --overwrite (overwrite=True)"
        return InputError(f"{self.path} already holds {contents}. Choose another directory{option}.")

    def _check_permissions(self) -> None:
        existing_path = next(filter(os.path.lexists, (self.path, *self.path.absolute().parents)))
        try:
            tempfile.TemporaryFile(dir=existing_path).close()
            with suppress(FileNotFoundError):
                self.path.stat()  # It fails if the name is too long.
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from None

    def check_usable(self) -> None:
        """Run the checks of `check_writable` that do not depend on `identity` and read no file."""
        self._check_permissions()
        has_earlier_job = self._has_ledger() or (self.path / self.record).exists()
        if not self.overwrite and not has_earlier_job and self._has_visible_files():
            raise self._create_conflict_error("other files")

    def check_writable(self, names: Iterable[str] = ()) -> None:
        """Check that the job can write its files, without creating any.

        Args:
            names: The relative paths that the job will write, besides `summaries` and `record`.

        Raises:
            InputError: The directory is not writable, contains other results and `overwrite` is not set, or
                has a file with one of these names that ppap did not write or that was modified.
        """
        self._check_permissions()
        if not self.path.exists():
            return
        unmodified = self._find_unmodified_files()
        if not self.overwrite and self._has_other_results(unmodified):
            raise self._create_conflict_error(self._describe_contents(unmodified))
        for name in names if self.overwrite is None else (*names, *self.summaries, self.record):
            if name not in unmodified and os.path.lexists(self.path / name):
                raise InputError(
                    f"{self.path / name} was not written by ppap, or was modified afterwards, so it is never "
                    "replaced. Move it, or choose another directory."
                )

    def _has_other_results(self, unmodified: Mapping[str, list[LedgerEntry]]) -> bool:
        if not all(self._select_job_entries(unmodified[name]) for name in unmodified.keys() - self.summaries):
            return True
        return self._has_visible_files() and not (
            self._has_job_record() or self.list_started_files() or self.read_progress()
        )

    def _describe_contents(self, unmodified: Mapping[str, list[LedgerEntry]]) -> str:
        if self.parts and all(self._select_job_entries(unmodified.get(name, ())) for name in self.parts):
            return "all requested files, and more"
        if self.record in unmodified:
            return f"a job with other settings, targets or seed, which its {self.record} lists"
        return "other files"

    @contextmanager
    def acquire_lock(self, names: Collection[str]) -> Iterator[None]:
        """Check `names` and lock the directory. A new directory is removed again if nothing is written."""
        self.check_writable(names)
        is_new = not self.path.exists()
        try:
            with cache.acquire_lock(self.path / LOCK_FILE, self.path):
                self.check_writable(names)  # Another run may have finished while this one waited.
                for temporary_file in self.path.rglob(f".*{storage.PARTIAL}"):
                    temporary_file.unlink()
                yield
        finally:
            if is_new and not self._has_ledger():
                with suppress(OSError):
                    (self.path / LOCK_FILE).unlink(missing_ok=True)
                    self.path.rmdir()

    def write_files(self, files: Mapping[str, bytes], writer: int = 0, notes: Mapping[str, Any] = {}) -> None:
        """Enter files in the ledger, then write them atomically.

        Args:
            files: The content of each file, by relative path.
            writer: The rank of this process. Each rank has its own ledger file.
            notes: JSON-serializable metadata to store in the ledger, by relative path.
        """
        encoded_notes = {name: json.dumps(notes[name]) for name in files if name in notes}
        entries = [
            LedgerEntry(_compute_sha256(content), self._get_job_id(name), name, encoded_notes.get(name, ""))
            for name, content in files.items()
        ]
        self._append_to_ledger(entries, writer)
        is_replacing = any((self.path / name).exists() for name in files if name not in self.summaries)
        if is_replacing and not self._has_job_record():  # The old record would describe replaced files.
            for name in (self.record, *self.summaries):
                (self.path / name).unlink(missing_ok=True)
        with ThreadPoolExecutor(WRITER_THREAD_COUNT) as pool:
            list(pool.map(storage.write_atomically, [self.path / name for name in files], files.values()))

    def write_record(self, record: Mapping[str, Any]) -> None:
        """Delete the unmodified files of earlier jobs with the same record name, then write `record`."""
        for name, entries in self._find_unmodified_files().items():
            is_same_job_type = any(entry.job.startswith(f"{self.record}:") for entry in entries)
            if is_same_job_type and not self._select_job_entries(entries) and name != self.record:
                (self.path / name).unlink()
        self.write_files({self.record: storage.encode_json({**record, "id": self.identity})})

    def save_files(self, files: Mapping[str, bytes], record: Mapping[str, Any]) -> Path:
        """Write `files` and then `record` under the lock, and return the directory."""
        with self.acquire_lock(files):
            self.write_files(files)
            self.write_record(record)
        return self.path


@contextmanager
def create_numbered_directory(stem: str, command: str) -> Iterator[Path]:
    """Reserve a directory `STEM-N` for a command that was given no output directory.

    Args:
        stem: The directory name without its number.
        command: The command line. An interrupted command gets its previous directory, so that it resumes.

    Yields:
        The directory, which is removed on exit if nothing was written to it.
    """
    marker = f".ppap-command-{cache.compute_digest(command)}"
    with ExitStack() as stack:
        for directory in (Path(f"{stem}-{number}") for number in count(1)):
            try:
                if not (directory / marker).exists():
                    directory.mkdir()
                    (directory / marker).touch()
                stack.enter_context(FileLock(directory / f"{marker}.lock", timeout=0))
            except (FileExistsError, Timeout):
                continue
            except OSError as error:
                raise InputError(
                    f"Cannot write to {directory}: {error.strerror}. Choose a directory with --out."
                ) from None
            break
        try:
            yield directory
            (directory / marker).unlink()
        finally:
            stack.close()
            (directory / f"{marker}.lock").unlink(missing_ok=True)
            if not any(directory.glob(f"{LEDGER_PREFIX}-*")):
                for name in (marker, LOCK_FILE):
                    (directory / name).unlink(missing_ok=True)
                with suppress(OSError):
                    directory.rmdir()
