"""Atomic writes, and the version of the file format."""

import errno
import io
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# One number for models, buffers and checkpoints. Incrementing it requires a migration, and new files in tests/fixtures.
FORMAT_VERSION = 4
_SIGNATURES = dict(zip=b"PK", pkl=b"\x80\x05")

PathOrFile = str | Path | io.BufferedIOBase


def check_version(version: int, file_kind: str) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This {file_kind} has format version {version}, and this release of sb3_dueling reads versions up to "
            f"{FORMAT_VERSION}: upgrade sb3_dueling."
        )


def sync_directory(directory: Path) -> None:
    """Flush the entries of ``directory`` to disk, so that a rename survives a power failure."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP):  # Windows and some mounts
            raise


@contextmanager
def atomic_write(path: PathOrFile, suffix: str) -> Iterator[io.BufferedIOBase]:
    """Yield a file that replaces ``path`` once it is complete and on disk. If ``path`` is an open file, yield it."""
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    path = Path(path)
    path = (path if path.suffix else Path(f"{path}.{suffix}")).resolve()  # SB3's rule for the suffix
    if path.is_dir():
        warnings.warn(f"`path={path}` is a directory, so the file is saved as {path}_2.", stacklevel=1)
        path = Path(f"{path}_2")  # as SB3 does, rather than lose a finished run
    _check_file_kind(path, suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        partial_path.unlink(missing_ok=True)
        raise
    # The file is complete from here on, so no error may delete it.
    _copy_mode(path, partial_path)
    try:
        partial_path.replace(path)
    except OSError as error:
        _save_without_rename(partial_path, path, error)
    sync_directory(path.parent)


def _check_file_kind(path: Path, suffix: str) -> None:
    """A name with a period, such as "lr_0.01", gets no suffix, so a model and its buffer could overwrite each other."""
    if suffix in _SIGNATURES and path.suffix != f".{suffix}" and path.is_file():
        with path.open("rb") as file:
            header = file.read(2)
        if header != _SIGNATURES[suffix] and header in _SIGNATURES.values():
            raise ValueError(f"`path={path}` holds another kind of file, which would be lost. Add the suffix .{suffix}.")


def _copy_mode(path: Path, partial_path: Path) -> None:
    try:
        if path.exists():
            shutil.copymode(path, partial_path)
    except OSError as error:  # CIFS mounts reject chmod
        warnings.warn(f"`path={path}` is saved with default permissions, as chmod raised {error!r}.", stacklevel=1)


def _save_without_rename(partial_path: Path, path: Path, rename_error: OSError) -> None:
    """Copy ``partial_path`` to ``path``, or to a new name if ``path`` exists: an interrupted overwrite would corrupt it."""
    destination = path.with_stem(f"{path.stem}_{uuid.uuid4().hex[:8]}") if path.exists() else path
    try:
        copy_file(partial_path, destination)
    except OSError as error:
        error.add_note(f"`path={path}` could not be written. The complete file is {partial_path}.")
        raise
    with suppress(OSError):  # the process that blocks the rename may block this too
        partial_path.unlink()
    if destination != path:
        warnings.warn(
            f"Replacing `path={path}` raised {rename_error!r}, so it is unchanged and the file is saved as {destination}.",
            stacklevel=1,
        )


def copy_file(source: Path, destination: Path) -> None:
    """Copy ``source`` to the new file ``destination``, and flush it to disk. A failure leaves no incomplete copy."""
    with source.open("rb") as source_file:
        destination.touch(exist_ok=False)
        try:
            with destination.open("wb") as file:
                shutil.copyfileobj(source_file, file)
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            destination.unlink()
            raise
