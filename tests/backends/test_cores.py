"""Counting the cores that workers may share."""

import pytest

from registry.base import process


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, {3}),
        ("0::/user/job", {"cpu.max": "max 100000", "user/cpu.max": "4000 1000", "user/job/cpu.max": "1 1000"}, {1, 4}),
        ("4:cpu,cpuacct:/outside\n3:cpuset:/", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, {2}),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, set()),
        ("", {}, set()),
    ],
)
def test_quotas_of_both_kinds_of_cgroup_are_found_at_any_depth(groups, files, quotas, tmp_path):
    for path, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{k}": f"{v}\n" for k, v in files.items()},
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert set(process.cpu_quotas(str(tmp_path))) == quotas


def test_the_smallest_quota_caps_the_cores(monkeypatch):
    monkeypatch.setattr(process, "cpu_quotas", lambda: [4096, 1])
    assert process.usable_cores() == 1
