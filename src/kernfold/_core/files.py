"""Writing a file so that a failure leaves the old one as it was."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` by an atomic rename once the block has written all of it."""
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device cannot be renamed over.
        with open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))  # A symbolic link stays one.
    partial = target.with_name(f"{target.name[:100]}.{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            if target.exists():
                target.open("ab").close()  # A rename would replace a read-only file too.
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = os.fspath(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
