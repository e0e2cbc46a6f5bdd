"""A file system with no flock, as some networks have."""

import errno
import fcntl
import os

import pytest
from tiny import losses, train

from relora.util.locks import file_lock


@pytest.fixture(autouse=True, params=[errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def no_flock(request, monkeypatch, tmp_path):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr("relora.util.locks._LEASE_SECONDS", 0.6)
    monkeypatch.setenv("RELORA_CACHE", str(tmp_path / "tokens"))


def test_a_run_takes_over_from_one_that_died_on_another_node(tmp_path, fine_tuning):
    (run := tmp_path / "run").mkdir()
    with file_lock(run / ".lock", wait=False):
        lease = (run / ".lock.lease").read_text()
    (run / ".lock.lease").write_text(lease.replace(os.uname().nodename, "elsewhere"))
    assert len(losses(train(run, **fine_tuning, max_steps=2))) == 2
    train(run, **fine_tuning, max_steps=2, resume_from_checkpoint="auto", dry_run=True)


def test_a_living_run_keeps_its_folder(tmp_path, fine_tuning, refused):
    with file_lock(tmp_path / ".lock", wait=False):
        assert "another run" in refused(tmp_path, **fine_tuning).lower()
