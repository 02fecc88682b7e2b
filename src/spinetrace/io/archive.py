"""Container format of models, priors and projects: a zip of one JSON header and .npy arrays, without pickles."""

import hashlib
import io
import json
import operator
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.atomic import replace_atomically, require_writable, translate_write_errors
from spinetrace.io.headers import Header
from spinetrace.io.migrations import migrate_archive
from spinetrace.io.output_writer import (
    MODIFIED_REASON,
    InputPaths,
    create_backup_directory,
    get_protection_reason,
    make_overwrite_error,
    warn_files_moved,
)

_HEADER_NAME = "header.json"
_MAX_UNPACKED_BYTES = 4_000_000_000  # guards against a zip bomb
# The zip's comment is this prefix, then the hexadecimal digest of all preceding bytes of the file.
_CHECKSUM_PREFIX = b"sha256:"
_CHECKSUM_LENGTH = 64


@dataclass(frozen=True)
class ArchiveFormat[H: Header]:
    """Reader and writer for one kind of archive.

    Attributes
    ----------
    kind : str
        "model", "prior" or "project".
    version : int
        The version that is written, and the newest that is read.
    header_type : type[H]
        Schema of the header.
    is_edited_in_place : bool
        Whether saving over the file is its normal use. If so, a file without a checksum is replaced without a backup.
    """

    kind: str
    version: int
    header_type: type[H]
    is_edited_in_place: bool = False

    @contextmanager
    def open_for_reading(self, path: Path) -> Iterator[tuple[H, dict[str, Array]]]:
        """Read an archive, and migrate it to the current version.

        Parameters
        ----------
        path : Path
            The archive.

        Yields
        ------
        tuple[H, dict[str, ndarray]]
            The validated header, and the arrays by stored key.

        Raises
        ------
        InputError
            If the file is unreadable, corrupt, newer or of another kind. An exception in the block counts as
            corruption.
        """
        with self.translate_read_errors(path, passthrough_types=InputError), zipfile.ZipFile(path) as archive:
            header = self._read_header(archive, path)
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            arrays = {name.removesuffix(".npy"): np.load(archive.open(name), allow_pickle=False) for name in names}
        with self.translate_read_errors(path):
            if header["version"] < self.version:
                header, arrays = migrate_archive(header, arrays)
            yield self.header_type.model_validate(header), arrays

    def check_destination(self, path: Path, input_paths: InputPaths = ()) -> None:
        """Raise the InputError that writing would raise, before a long computation.

        Parameters
        ----------
        path : Path
            The archive to be written.
        input_paths : InputPaths
            Files that must not be overwritten.
        """
        require_writable(path.resolve())
        self._check_overwrite(path.resolve(), input_paths)

    @contextmanager
    def stage_file(self, path: Path, entries: Mapping[str, Any], arrays: Mapping[str, Array]) -> Iterator[None]:
        """Write a temporary file on entry, and rename it to `path` if the block succeeds.

        Parameters
        ----------
        path : Path
            The archive to be written.
        entries : Mapping[str, Any]
            Header entries, by stored key.
        arrays : Mapping[str, ndarray]
            Arrays, by stored key.

        Raises
        ------
        InputError
            If `path` is not writable, or is a file that must not be overwritten.
        """
        path = path.resolve()  # replace the target of a symbolic link, not the link
        header = {"format": f"spinetrace-{self.kind}", "version": self.version}
        header |= self.header_type.model_validate(entries).model_dump()
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.comment = _CHECKSUM_PREFIX + bytes(_CHECKSUM_LENGTH)
            archive.writestr(_HEADER_NAME, json.dumps(header, indent=1))
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(_embed_checksum(buffer.getvalue()))
            needs_backup = self._check_overwrite(path, ())
            yield
            if needs_backup:
                backup_directory = create_backup_directory(path.parent)
                path.replace(backup_directory / path.name)
                warn_files_moved([path.name], backup_directory)

    @contextmanager
    def translate_read_errors(self, path: Path, passthrough_types: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """Convert any exception in the block to an InputError about the file.

        Parameters
        ----------
        path : Path
            The file to name in the message.
        passthrough_types : type[Exception] or tuple[()]
            Exception type that propagates unchanged.
        """
        try:
            yield
        except passthrough_types:
            raise
        except Exception as error:  # zipfile and numpy raise many exception types on corrupt input
            if isinstance(error, OSError) and error.filename:
                raise InputError(f"Cannot read {path}: {error.strerror}.") from error
            raise InputError(f"{path.name} is not a Spinetrace {self.kind}, or it is damaged.") from error

    def _read_header(self, archive: zipfile.ZipFile, path: Path) -> dict[str, Any]:
        """Return the raw header, after checking the archive's size, kind and version."""
        if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
            raise ValueError(f"The archive unpacks to more than {_MAX_UNPACKED_BYTES} bytes.")
        header: dict[str, Any] = json.loads(archive.read(_HEADER_NAME))
        kind = {f"spinetrace-{kind}": kind for kind in ("model", "prior", "project")}[header["format"]]
        if kind != self.kind:
            raise InputError(f"{path.name} is not a Spinetrace {self.kind}, but a {kind}.")
        if operator.index(header["version"]) > self.version:
            raise InputError(
                f"{path.name} was saved by a newer Spinetrace ({kind} format {header['version']}; this reads up "
                f"to {self.version}). Update Spinetrace to open it."
            )
        return header

    def _check_overwrite(self, path: Path, input_paths: InputPaths) -> bool:
        """Raise InputError if `path` must not be overwritten. Otherwise return whether it needs a backup."""
        if not os.path.lexists(path):
            return False
        with translate_write_errors(path):
            if reason := get_protection_reason(path, input_paths):
                raise make_overwrite_error(path, reason)
            try:
                with zipfile.ZipFile(path) as archive:
                    has_checksum = archive.comment.startswith(_CHECKSUM_PREFIX)
                    self._read_header(archive, path)
            except Exception as error:
                raise make_overwrite_error(path, f"is not a {self.kind} that this Spinetrace wrote") from error
            if has_checksum:
                data = path.read_bytes()
                if data != _embed_checksum(data):
                    raise make_overwrite_error(path, MODIFIED_REASON)
        return not (has_checksum or self.is_edited_in_place)


def _embed_checksum(data: bytes) -> bytes:
    """Return `data` with its last bytes replaced by the digest of the preceding ones."""
    body = data[:-_CHECKSUM_LENGTH]
    return body + hashlib.sha256(body).hexdigest().encode()
