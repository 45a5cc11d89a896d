import math

import pytest

from coterie._system.cores import cpu_quota


@pytest.fixture
def quota(tmp_path):
    def measure(cgroup, mounts, files):
        (tmp_path / "cgroup").write_text(cgroup)
        lines = [f"9 1 0:9 {root} {tmp_path / at} rw shared:1 - {fs}\n" for root, at, fs in mounts]
        (tmp_path / "mountinfo").write_text("".join(lines))
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return cpu_quota(str(tmp_path))

    return measure


V2 = [("/", "v2", "cgroup2 cgroup2 rw")]


def test_an_ancestors_quota_binds(quota):
    files = {"v2/a/cpu.max": "250000 100000", "v2/a/b/cpu.max": "800000 100000"}
    assert quota("0::/a/b/c\n", V2, files | {"v2/a/b/c/cpu.max": "max 100000"}) == 2.5


def test_a_container_sees_its_cgroup_as_the_root(quota):
    assert quota("0::/\n", V2, {"v2/cpu.max": "50000 100000"}) == 0.5


def test_version_1_mounted_at_a_subtree(quota):
    mounts = [
        ("/docker/x", "set", "cgroup cgroup rw,cpuset"),
        ("/docker/x", "v1", "cgroup cgroup rw,cpu,cpuacct"),
    ]
    files = {"v1/cpu.cfs_quota_us": 300000, "v1/cpu.cfs_period_us": 100000}
    assert quota("3:cpuset:/\n2:cpu,cpuacct:/docker/x\n", mounts, files) == 3
    assert quota("2:cpu,cpuacct:/docker/x\n", mounts, {"v1/cpu.cfs_quota_us": -1}) == math.inf


def test_no_cgroups(tmp_path):
    assert cpu_quota(str(tmp_path)) == math.inf


def test_affinity_counts(python):
    source = """
        from coterie._system.cores import usable_cores
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(usable_cores())
    """
    assert python(source, "main.py").communicate() == ("1\n", "")
