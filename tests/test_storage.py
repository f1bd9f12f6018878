"""Private writes under real kills and on a full disk."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from pree_hf import storage
from pree_hf.storage import staged_private, write_private

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kills, limits and unnamed files")

SECRET = b"a secret trigger " * 1000
SYSTEMS = ["unnamed files", "hard links", "neither"]

# Dies before the system call of this number, counted from the start of the write.
_WRITER = """
import os, signal, sys
from pathlib import Path
from pree_hf import storage

path, system, replace, left = Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "True", int(sys.argv[4])
content = sys.stdin.buffer.read()

def refuse(*arguments, **options):
    raise PermissionError

def count_down(frame, event, function):
    global left
    if event == "c_call" and function.__name__ in ("open", "fsync", "link", "rename", "replace", "unlink"):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)

if system != "unnamed files":
    storage._open_unnamed = lambda folder: None
if system == "neither":
    os.link = refuse
sys.setprofile(count_down)
storage.write_private(path, content, replace=replace)
"""


@pytest.fixture(params=[*SYSTEMS, "unnamed files that cannot be linked"])
def system(request, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    if request.param in SYSTEMS[1:]:
        monkeypatch.setattr(storage, "_open_unnamed", lambda folder: None)
    if request.param not in SYSTEMS[:2]:
        monkeypatch.setattr(os, "link", refuse)


def held(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("kind", "replace", "before"),
    [*((kind, False, None) for kind in SYSTEMS), (SYSTEMS[0], True, None), (SYSTEMS[0], True, b"old")],
)
def test_a_kill_at_any_step_leaves_the_file_whole_or_as_it_was(tmp_path, kind, replace, before):
    path, outcomes = tmp_path / "keys.json", set()
    for step in range(30):
        path.write_bytes(before) if before else path.unlink(missing_ok=True)
        command = [sys.executable, "-c", _WRITER, path, kind, str(replace), str(step)]
        if (status := subprocess.run(command, input=SECRET).returncode) == 0:
            break
        assert status == -signal.SIGKILL
        left = held(tmp_path)
        outcomes.add(left.pop(path.name, None))
        assert not left or before or kind != "unnamed files"
        write_private(path, SECRET, replace=path.exists())
        assert held(tmp_path) == {path.name: SECRET}
    assert status == 0 and outcomes == {before, SECRET}


def test_a_full_disk_is_known_before_the_block_runs_and_leaves_nothing(tmp_path, system):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError) as failure, staged_private(tmp_path / "keys.json", SECRET):
            raise AssertionError("the bytes were not on the disk")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG and not held(tmp_path)


def test_a_staged_file_outlives_other_writes_and_appears_only_after_its_block(tmp_path, system):
    path = tmp_path / "keys.json"
    with pytest.raises(KeyError), staged_private(path, SECRET):
        raise KeyError
    assert not held(tmp_path)
    with staged_private(path, SECRET):
        write_private(tmp_path / "other", b"other")
        assert not path.exists()
    assert held(tmp_path) == {path.name: SECRET, "other": b"other"}
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_file_that_appeared_meanwhile_is_not_overwritten(tmp_path, system):
    path = tmp_path / "keys.json"
    with pytest.raises(FileExistsError), staged_private(path, SECRET):
        path.write_bytes(b"precious")
    assert held(tmp_path) == {path.name: b"precious"}


def test_only_this_packages_leftover_files_are_removed(tmp_path):
    (tmp_path / ".pree-hf-model.partial").mkdir()
    (tmp_path / ".download.partial").touch()
    write_private(tmp_path / "keys.json", SECRET)
    assert len(list(tmp_path.iterdir())) == 3
