import functools
import math
import os

import pytest

from anyshape import settings
from anyshape.errors import SettingError


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Stands a made-up machine in for this one, and gives its CPU quota."""
    monkeypatch.delenv("ANYSHAPE_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    quota = functools.partial(settings.cpu_quota, tmp_path / "mount", tmp_path / "membership")
    monkeypatch.setattr(settings, "cpu_quota", quota)

    def make(membership=None, files=None, cpus=16):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cpus)), raising=False)
        if membership is not None:
            (tmp_path / "membership").write_bytes(os.fsencode(membership))
        for name, text in (files or {}).items():
            path = tmp_path / "mount" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        return quota()

    return make


def version_1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(("text", "count"), [("3", 3), ("4,2", 4), ("64", 16), ("0", 16), ("many", 16), ("", 16)])
def test_a_worker_keeps_to_the_share_that_its_launcher_gave_it(machine, monkeypatch, text, count):
    machine()
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert settings.thread_count() == count
    monkeypatch.setenv("ANYSHAPE_NUM_THREADS", "5")
    assert settings.thread_count() == 5


@pytest.mark.parametrize(("text", "count"), [("1", 1), (" 24\n", 24), ("007", 7), ("1024", 1024), ("", 2), (" ", 2)])
def test_the_variable_overrides_the_machine_unless_it_is_blank(machine, monkeypatch, text, count):
    machine("0::/", {"cpu.max": "200000 100000"})
    monkeypatch.setenv("ANYSHAPE_NUM_THREADS", text)
    assert settings.thread_count() == count


@pytest.mark.parametrize("text", ["0", "-1", "2.5", "four", "4,2", "1025", "²"])
def test_a_bad_thread_count_is_named(monkeypatch, text):
    monkeypatch.setenv("ANYSHAPE_NUM_THREADS", text)
    with pytest.raises(SettingError, match=f"ANYSHAPE_NUM_THREADS .* from 1 to 1024, not '{text}'"):
        settings.thread_count()


@pytest.mark.parametrize(
    ("cpus", "limit", "count"),
    [(3, "max", 3), (3, 800_000, 3), (16, 250_000, 2), (16, 10_000, 1), (4096, "max", settings.MAX_THREADS)],
)
def test_threads_fit_both_the_affinity_and_the_quota(machine, cpus, limit, count):
    machine("0::/", {"cpu.max": f"{limit} 100000"}, cpus)
    assert settings.thread_count() == count


@pytest.mark.parametrize(("reported", "count"), [(6, 6), (None, 1)])
def test_a_system_without_affinity_or_groups_uses_its_cpu_count(machine, monkeypatch, reported, count):
    machine()
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(os, "cpu_count", lambda: reported)
    assert settings.thread_count() == count


GROUPS = {
    "a parent is tighter": ("0::/a/b\n", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, 1.5),
    "the group is tighter": ("0::/a/b\n", {"a/cpu.max": "max 100000", "a/b/cpu.max": "100000 50000"}, 2),
    "siblings and children": ("0::/a\n", {"b/cpu.max": "1 1", "a/c/cpu.max": "1 1"}, math.inf),
    "a colon in the name": ("0::/pod:cri:1\n", {"pod:cri:1/cpu.max": "3 1"}, 3),
    "a name that is not UTF-8": ("0::/caf\udce9\n", {"cpu.max": "3 1"}, 3),
    "a group out of view": ("0::/../other\n", {"cpu.max": "1 1"}, math.inf),
    "malformed lines": ("\nnonsense\n0::/a\n", {"cpu.max": "3 1", "a/cpu.max": "1 0"}, 3),
    "v1 nested": ("3:cpu,cpuacct:/a/b\n", version_1("cpu,cpuacct/a", 300_000) | version_1("cpu,cpuacct/a/b", -1), 3),
    "v1 unlimited": ("3:cpu:/\n", version_1("cpu", -1), math.inf),
    "v1 mounted at the container's group": ("3:cpu:/docker/1f\n0::/\n", version_1("cpu", 50_000), 0.5),
    "v1 mounted under another name": ("3:cpuacct,cpu:/a\n", version_1("cpu/a", 200_000), 2),
    "v1 other controllers": ("4:cpuset:/a\n3:cpu:/\n", version_1("cpu/a", 1) | version_1("cpuset/a", 1), math.inf),
}


@pytest.mark.parametrize(("membership", "files", "cores"), GROUPS.values(), ids=GROUPS)
def test_the_quota_is_the_tightest_on_the_way_to_the_root(machine, membership, files, cores):
    assert machine(membership, files) == cores
