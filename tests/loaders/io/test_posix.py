import ast
import re
import subprocess
import sys

import pytest

from tfdebug.analyzers.compute.tasks import thread_count
from tfdebug.loaders.io import posix

from support import ROOT

POSIX_ONLY = re.compile(
    r"""\b(pread|preadv|pwrite|pwritev|gete?[ug]id|st_blocks|st_[ug]id|killpg|setsid|sched_[gs]etaffinity|setitimer
    |start_new_session|preexec_fn|O_NONBLOCK|O_NOFOLLOW|O_DIRECT|posix_f\w+|statvfs|sysconf|os\.fork|mkfifo
    |SIG(BUS|VTALRM|ALRM|KILL|HUP|PIPE|USR\d))\b
    |\b(import|from)\ (resource|fcntl|termios|pwd|grp|pty)\b
    |["']/(tmp|proc|dev)\b""",
    re.VERBOSE,
)


def code_of(path):
    """The source, without the names of signals in its strings, which quote what a job prints."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = re.sub(r"SIG[A-Z]+", "", node.value)
    return ast.unparse(tree)


def test_only_one_module_names_what_only_posix_has():
    sources = [path for folder in ("api", "analyzers", "cli", "loaders") for path in (ROOT / folder).rglob("*.py")]
    assert [path for path in sources if POSIX_ONLY.search(code_of(path))] == [ROOT / "loaders/io/posix.py"]


def test_starting_the_isolation_worker_imports_nothing_slow():
    program = "import sys, tfdebug.loaders.io.isolation_worker; print(*sys.modules)"
    imported = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"numpy", "msgspec", "charset_normalizer"}.intersection(imported)


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [1.5]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, [4]),
        (
            "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [0.5],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_containers_quota_is_read(tmp_path, groups, files, quotas):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(posix.cpu_quotas(f"{tmp_path}/")) == quotas


def test_the_default_thread_count_keeps_to_the_quota(monkeypatch):
    monkeypatch.setattr(posix, "cpu_quotas", lambda: [0.5, 8])
    assert (thread_count(None), thread_count(3)) == (1, 3)
