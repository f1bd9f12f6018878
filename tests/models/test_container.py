"""On mock folders of control groups."""

from types import SimpleNamespace

import psutil
import pytest

from pree_hf.models import container
from pree_hf.models.container import fit_threads
from pree_hf.models.main_memory import free_main_memory

MACHINE = 10**12


@pytest.fixture
def contain(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))

    def contain(version, files, *, own="/", root="/"):
        controllers, kind = {1: ("cpu,memory", "cgroup"), 2: ("", "cgroup2")}[version]
        (tmp_path / "cgroup").write_text(f"7:pids:/other\n0:{controllers}:{own}\n")
        (tmp_path / "mountinfo").write_text(
            "20 1 8:1 / / rw - ext4  rw\n"
            f"30 20 0:9 {root} {tmp_path}/mounted rw shared:4 - {kind} {kind} rw,{controllers}\n"
        )
        for name, content in files.items():
            (file := tmp_path / "mounted" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{content}\n")

    return contain


def memory(version, group, limit, used, cached=0):
    stat = f"active_file {cached // 2}\ninactive_file {cached // 2}\nshmem 50\nfile {cached + 50}"
    if version == 2:
        files = {"max": limit or "max", "current": used, "stat": stat}
    else:
        stat = "\n".join(["inactive_file 1", *(f"total_{line}" for line in stat.splitlines())])
        files = {"limit_in_bytes": limit or 2**63 - 4096, "usage_in_bytes": used, "stat": stat}
    return {f"{group}/memory.{name}": content for name, content in files.items()}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("groups", "where", "free"),
    [
        ([(".", 1000, 300)], {}, 700),
        ([(".", 1000, 990, 600)], {}, 610),
        ([(".", 1000, 1010)], {}, 0),
        ([(".", None, 300)], {}, MACHINE),
        ([(".", 2 * MACHINE, 300)], {}, MACHINE),
        ([("job", 1000, 900), ("job/step", 500, 100)], {"own": "/job/step"}, 100),
        ([("job", 1000, 200), ("job/step", 500, 100)], {"own": "/job/step"}, 400),
        ([("job", 1000, 200), ("job/step", None, 100), ("other", 9, 1)], {"own": "/job/step"}, 800),
        ([(".", 1000, 300), ("a:b", 500, 100)], {"own": "/docker/id/a:b", "root": "/docker/id"}, 400),
        ([(".", 1000, 300)], {"own": "/mine", "root": "/another"}, MACHINE),
    ],
)
def test_free_memory_is_what_the_tightest_limit_leaves(contain, version, groups, where, free):
    contain(version, {name: text for one in groups for name, text in memory(version, *one).items()}, **where)
    assert free_main_memory() == free


def test_a_system_without_control_groups_has_no_limit(contain):
    assert free_main_memory() == MACHINE


@pytest.mark.parametrize(
    ("version", "files", "before", "threads"),
    [
        (2, {"cpu.max": "250000 100000", "job/cpu.max": "max 100000"}, None, "2"),
        (2, {"cpu.max": "800000 100000", "job/cpu.max": "50000 100000"}, None, "1"),
        (2, {"cpu.max": "250000 100000"}, "7", "7"),
        (2, {"cpu.max": "2000000 100000"}, None, None),
        (1, {"job/cpu.cfs_quota_us": 200000, "job/cpu.cfs_period_us": 50000}, None, "4"),
        (1, {"job/cpu.cfs_quota_us": -1, "job/cpu.cfs_period_us": 100000}, None, None),
    ],
)
def test_threads_keep_within_the_quota(contain, monkeypatch, version, files, before, threads):
    contain(version, files, own="/job")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(32), raising=False)
    environment = {"OMP_NUM_THREADS": before} if before else {}
    monkeypatch.setattr(container, "os", SimpleNamespace(environ=environment))
    fit_threads()
    assert environment.get("OMP_NUM_THREADS") == threads
