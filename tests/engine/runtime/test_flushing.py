"""Files reach the disk while others are written, and all have by the end."""

import errno
import os
import stat
import threading

import pytest

from streamsvd.runtime.flushing import flushing


def test_files_are_flushed_early_and_again_if_they_were_replaced(tmp_path, monkeypatch):
    flushed, began = set(), threading.Event()

    def note(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            flushed.add(os.read(descriptor, 16))
        began.set()

    monkeypatch.setattr(os, "fsync", note)
    (tmp_path / "first").write_bytes(b"first")
    with flushing(str(tmp_path)):
        assert began.wait(30)
        (tmp_path / "first").write_bytes(b"again")
        (tmp_path / "inner").mkdir()
        (tmp_path / "inner" / "last").write_bytes(b"last")
    assert flushed >= {b"first", b"again", b"last"}


def test_a_filesystem_that_cannot_flush_folders_is_no_failure(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", refuse)
    with flushing(str(tmp_path)):
        (tmp_path / "inner").mkdir()
    assert os.listdir(tmp_path) == ["inner"]


def test_a_failure_that_is_reported_once_is_raised(tmp_path, monkeypatch):
    failed = threading.Event()

    def fail_once(_):
        if not failed.is_set():
            failed.set()
            raise OSError("lost a write")

    monkeypatch.setattr(os, "fsync", fail_once)
    (tmp_path / "file").write_bytes(b"data")
    with pytest.raises(OSError, match="lost a write"), flushing(str(tmp_path)):
        failed.wait(30)
