"""A write that fails leaves the old file, and one that works leaves the file what it was to the system."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest
from support import full_disk

import kernfold as kf
from kernfold._cli import pictures
from kernfold._core.files import replacing


def draw(path):
    pictures.write(path, *np.zeros((3, 8, 8, 4), "uint8"))


@pytest.mark.parametrize("write", [kf.export_wisdom, draw])
def test_a_full_disk_leaves_the_old_file(tmp_path, write):
    path = tmp_path / "old"
    path.write_text("precious" * 10)
    with pytest.raises((OSError, kf.ValidationError), match="too large"), full_disk():
        write(path)
    assert path.read_text() == "precious" * 10 and list(tmp_path.iterdir()) == [path]


def test_a_link_stays_a_link_and_permissions_stay(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with replacing(link) as file:
        file.write(b"new")
    assert link.is_symlink() and target.read_bytes() == b"new" and stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_pipe_is_written_to():
    reading, writing = os.pipe()
    with open(reading, "rb") as reader:
        with open(writing, "wb"), replacing(f"/dev/fd/{writing}") as file:
            file.write(b"new")
        assert reader.read() == b"new"


def test_an_error_names_the_path_that_was_given(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        kf.export_wisdom(tmp_path / "absent" / "wisdom.json")
    assert Path(caught.value.filename) == tmp_path / "absent" / "wisdom.json"
