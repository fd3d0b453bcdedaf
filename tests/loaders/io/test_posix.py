import re
import subprocess
import sys

from support import ROOT

POSIX_ONLY = re.compile(
    r"""\b(pread|preadv|pwrite|pwritev|gete?[ug]id|st_blocks|st_[ug]id|killpg|setsid|sched_[gs]etaffinity|setitimer
    |start_new_session|preexec_fn|O_NONBLOCK|O_NOFOLLOW|O_DIRECT|posix_f\w+|statvfs|sysconf|os\.fork|mkfifo
    |SIG(BUS|VTALRM|ALRM|KILL|HUP|PIPE|USR\d))\b
    |\b(import|from)\ (resource|fcntl|termios|pwd|grp|pty)\b
    |["']/(tmp|proc|dev)\b""",
    re.VERBOSE,
)


def test_only_one_module_names_what_only_posix_has():
    sources = [path for folder in ("api", "analyzers", "cli", "loaders") for path in (ROOT / folder).rglob("*.py")]
    assert [path for path in sources if POSIX_ONLY.search(path.read_text())] == [ROOT / "loaders/io/posix.py"]


def test_starting_the_isolation_worker_imports_nothing_slow():
    program = "import sys, tfdebug.loaders.io.isolation_worker; print(*sys.modules)"
    imported = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"numpy", "msgspec", "charset_normalizer"}.intersection(imported)
