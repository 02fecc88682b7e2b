"""Transactional writing of output files, which never overwrites the user's data.

A file is replaced only if Spinetrace wrote it in the same output set, it is unmodified, and it is not an input. Each
output directory has a hidden manifest of digests. Priors and projects embed their digest: see `archive`.
"""

import logging
import os
import stat
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from spinetrace.core.errors import InputError
from spinetrace.io.atomic import (
    compute_file_digest,
    hold_file_lock,
    require_writable,
    sync_file,
    translate_write_errors,
)

FileWriter = Callable[[Path], object]
InputPaths = Sequence[Path | None]
_MANIFEST_NAME = ".spinetrace.json"
_LOCK_NAME = ".spinetrace.lock"
_STAGING_PREFIX = ".partial-result-"
MODIFIED_REASON = "was changed after Spinetrace wrote it"
logger = logging.getLogger("spinetrace")


class _ManifestEntry(BaseModel):
    """The output set (`kind`) and the digests of one file. The field names are stored keys."""

    kind: str
    digests: list[str]
    """SHA-256 digests. Both versions are listed during a replacement, so that a crash leaves neither as modified."""


_MANIFEST_ADAPTER = TypeAdapter(dict[str, _ManifestEntry])


@dataclass(frozen=True)
class OutputSet:
    """Files that are read together, so that a new set must replace the whole of an old one.

    Attributes
    ----------
    name : str
        Identifies the set in manifests and in messages, so it must not change.
    file_names : Sequence[str]
        Every name that the set can have. The first is removed first and committed last, so it marks a complete set.
    is_in_directory : Callable[[Path], bool]
        Returns whether a directory holds such a set without a manifest, as Spinetrace 0.1 wrote it.
    """

    name: str
    file_names: Sequence[str]
    is_in_directory: Callable[[Path], bool] = lambda _: False


@dataclass(frozen=True)
class Destination:
    """A directory that receives an output set.

    Attributes
    ----------
    directory : Path
        Created on writing, if missing.
    output_set : OutputSet
        The files that may be written or replaced.
    input_paths : InputPaths
        Files that must not be overwritten. None is ignored.
    """

    directory: Path
    output_set: OutputSet
    input_paths: InputPaths = ()

    def check_files(self, names: Collection[str]) -> None:
        """Raise the InputError that `write_files` would raise, before a long computation.

        Parameters
        ----------
        names : Collection[str]
            File names that will be written.
        """
        require_writable(self.directory / _MANIFEST_NAME)
        self._classify_existing_files(names, self._read_manifest())

    def list_superseded_files(self) -> list[Path]:
        """Return the earlier outputs that `write_files` would delete."""
        return [self.directory / name for name in self._classify_existing_files((), self._read_manifest())[0]]

    def write_files(self, files: Mapping[str, FileWriter]) -> None:
        """Replace the whole earlier set with new files, or change nothing on failure.

        Parameters
        ----------
        files : Mapping[str, FileWriter]
            For each file name, a function that writes to the path that it is given. Names outside the set are ignored.

        Raises
        ------
        InputError
            If writing fails, or would overwrite a protected file.
        """
        with translate_write_errors(self.directory), ExitStack() as rollback:
            for directory in reversed([self.directory, *self.directory.parents]):
                if not directory.exists():
                    rollback.callback(_remove_unused_directory, directory)
            with hold_file_lock(self.directory / _LOCK_NAME):
                try:
                    names = [name for name in self.output_set.file_names if name in files]
                    self._commit_files({name: self._stage_file(name, files[name]) for name in names})
                finally:
                    # This includes the files that a killed run left.
                    for staged_path in self.directory.glob(f"{_STAGING_PREFIX}*"):
                        staged_path.unlink()
            rollback.pop_all()

    def _stage_file(self, name: str, writer: FileWriter) -> Path:
        """Write the file `name` under a temporary name, and return that path."""
        path = self.directory / f"{_STAGING_PREFIX}new-{name}"
        with translate_write_errors(self.directory / name):
            writer(path)
            sync_file(path)
        return path

    def _commit_files(self, staged_paths: Mapping[str, Path]) -> None:
        """Remove all old files before renaming any new one, so that a crash cannot mix two runs."""
        manifest = self._read_manifest()
        directory = self.directory
        kind = self.output_set.name
        replaceable_names, unverified_names, protected_names = self._classify_existing_files(staged_paths, manifest)
        new_entries = {
            name: _ManifestEntry(kind=kind, digests=[compute_file_digest(path)]) for name, path in staged_paths.items()
        }
        transitional_entries = {
            name: _ManifestEntry(kind=kind, digests=new_entries[name].digests + manifest[name].digests)
            for name in replaceable_names
            if name in new_entries
        }
        with ExitStack() as rollback:

            def move_file(source: Path, target: Path) -> None:
                source.replace(target)
                rollback.callback(target.replace, source)

            if unverified_names:
                backup_directory = create_backup_directory(directory)
                rollback.callback(backup_directory.rmdir)
                for name in reversed(unverified_names):  # the file that identifies the set moves last
                    move_file(directory / name, backup_directory / name)
            rollback.callback(self._write_manifest, manifest)
            self._write_manifest(manifest | new_entries | transitional_entries)
            for name in replaceable_names:
                move_file(directory / name, directory / f"{_STAGING_PREFIX}old-{name}")
            for name, path in reversed([*staged_paths.items()]):
                move_file(path, directory / name)
            self._write_manifest(
                {name: entry for name, entry in manifest.items() if name not in replaceable_names} | new_entries
            )
            rollback.pop_all()
        if unverified_names:
            warn_files_moved(unverified_names, backup_directory)
        if protected_names:
            logger.warning(
                "Left unchanged in %s, and not part of this result: %s.", directory, ", ".join(protected_names)
            )

    def _classify_existing_files(
        self, names: Collection[str], manifest: Mapping[str, _ManifestEntry]
    ) -> tuple[list[str], ...]:
        """Return the names of existing files that are replaceable, unverified and protected.

        Raises InputError if a protected file is among `names`.
        """
        replaceable_names: list[str] = []
        unverified_names: list[str] = []
        protected_names: list[str] = []
        with translate_write_errors(self.directory):
            has_entries = any(entry.kind == self.output_set.name for entry in manifest.values())
            is_unrecorded = not has_entries and self.output_set.is_in_directory(self.directory)
            for name in self.output_set.file_names:
                path = self.directory / name
                entry = manifest.get(name)
                if not os.path.lexists(path):
                    continue
                if reason := get_protection_reason(path, self.input_paths):
                    pass
                elif entry is None:
                    reason = None if is_unrecorded else "was not written by Spinetrace"
                elif entry.kind != self.output_set.name:
                    reason = f"belongs to {entry.kind}"
                elif compute_file_digest(path) not in entry.digests:
                    reason = MODIFIED_REASON
                if reason is None:
                    (replaceable_names if entry else unverified_names).append(name)
                elif name in names:
                    raise make_overwrite_error(path, reason)
                elif entry and entry.kind == self.output_set.name:
                    protected_names.append(name)
        return replaceable_names, unverified_names, protected_names

    def _read_manifest(self) -> dict[str, _ManifestEntry]:
        try:
            return _MANIFEST_ADAPTER.validate_json((self.directory / _MANIFEST_NAME).read_bytes())
        except OSError, ValidationError:
            return {}  # no file is then verified as an output

    def _write_manifest(self, manifest: dict[str, _ManifestEntry]) -> None:
        data = _MANIFEST_ADAPTER.dump_json(manifest, indent=1)
        self._stage_file(_MANIFEST_NAME, lambda path: path.write_bytes(data)).replace(self.directory / _MANIFEST_NAME)


def read_output_set_names(directory: Path) -> dict[str, str]:
    """Return the name of each recorded file's output set, by file name.

    Parameters
    ----------
    directory : Path
        The result is empty if it has no valid manifest.
    """
    manifest = Destination(directory, OutputSet("", []))._read_manifest()
    return {name: entry.kind for name, entry in manifest.items()}


def get_protection_reason(path: Path, input_paths: InputPaths) -> str | None:
    """Return why a file must not be replaced regardless of its origin, or None.

    Parameters
    ----------
    path : Path
        An existing directory entry.
    input_paths : InputPaths
        The inputs of the current run.
    """
    if path.exists() and any(
        input_path and input_path.exists() and path.samefile(input_path) for input_path in input_paths
    ):
        return "is one of the inputs"
    mode = path.lstat().st_mode
    if not stat.S_ISREG(mode):
        return "is a directory" if stat.S_ISDIR(mode) else "is a link or a device"
    return None if mode & stat.S_IWUSR else "is read-only"


def make_overwrite_error(path: Path, reason: str) -> InputError:
    """Return the error for a file that must not be overwritten.

    Parameters
    ----------
    path : Path
        The file.
    reason : str
        A predicate that follows the path, such as "is read-only".
    """
    return InputError(f"{path} {reason}, and would be overwritten. Move it, or choose another output path.")


def create_backup_directory(directory: Path) -> Path:
    """Create and return a uniquely named subdirectory for files that cannot be verified.

    Parameters
    ----------
    directory : Path
        The existing parent directory.
    """
    backup_directory = directory / f"earlier {datetime.now():%Y-%m-%d %H.%M} {uuid.uuid4().hex[:4]}"
    backup_directory.mkdir()
    return backup_directory


def warn_files_moved(names: Iterable[str], backup_directory: Path) -> None:
    """Log a warning that files were moved to a backup directory.

    Parameters
    ----------
    names : Iterable[str]
        The files' names.
    backup_directory : Path
        Their new location.
    """
    logger.warning(
        "Moved to %s, since they have no recorded digest and may have been edited: %s.",
        backup_directory,
        ", ".join(names),
    )


def _remove_unused_directory(directory: Path) -> None:
    """Remove `directory` if it holds at most the lock and the manifest."""
    with suppress(OSError):
        if {path.name for path in directory.iterdir()} <= {_LOCK_NAME, _MANIFEST_NAME}:
            for path in directory.iterdir():
                path.unlink()
            directory.rmdir()
