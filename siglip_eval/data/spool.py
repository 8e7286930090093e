"""Temporary storage for images from Parquet files and compressed shards, which are not seekable."""

import os
import tempfile
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Any

from siglip_eval.core.errors import InputError
from siglip_eval.data.rows import ImageRef

MAX_IN_MEMORY_BYTES = 64 << 20


class Spool:
    """Keeps images in memory up to a limit, then in an unlinked file, which no crash leaves."""

    def __init__(self) -> None:
        self._total_bytes = self._written_bytes = 0
        self._lock = threading.Lock()

    def add_image(self, ref: ImageRef) -> ImageRef:
        """Move an image's bytes to the temporary file if MAX_IN_MEMORY_BYTES is exceeded.

        Args:
            ref: The image.

        Returns:
            A reference to the spooled bytes, or `ref` if they were not moved.

        Raises:
            InputError: The temporary file cannot be written.
        """
        if not isinstance(ref.data, bytes):
            return ref
        self._total_bytes += (size := len(ref.data))
        if self._total_bytes <= MAX_IN_MEMORY_BYTES:
            return ref
        try:
            self._file.seek(self._written_bytes)
            self._file.write(ref.data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"The images of {ref.path} cannot be unpacked ({error}). Set TMPDIR to a "
                "directory with enough free space."
            ) from error
        self._written_bytes += size
        return replace(ref, data=_SpooledData(self, self._written_bytes - size, size))

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _close_file, file)
        return file

    def read_span(self, offset: int, size: int) -> bytes:
        """Read bytes from the temporary file.

        Args:
            offset: The start position.
            size: The number of bytes.

        Returns:
            The bytes.
        """
        # Forked processes share the file's position, but not the lock.
        if hasattr(os, "pread"):
            return os.pread(self._file.fileno(), size, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


@dataclass(frozen=True, slots=True)
class _SpooledData:
    spool: Spool
    offset: int
    size: int

    def __call__(self) -> bytes:
        return self.spool.read_span(self.offset, self.size)

    def __len__(self) -> int:
        return self.size

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as plain bytes, because another process cannot open the file."""
        return bytes, (self(),)


def _close_file(file: IO[bytes]) -> None:
    # After a failed write, closing tries that write again.
    with suppress(OSError):
        file.close()
