import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["TFDEBUG_CACHE_DIR"] = str(Path(__file__).parent.parent / ".pytest_cache" / "tfdebug")
os.environ["TFDEBUG_TRACEBACK"] = "1"
for name in ("COLUMNS", "NO_COLOR", "FORCE_COLOR", "LC_ALL", "LANG"):
    os.environ.pop(name, None)

# A background job ignores Ctrl-C, and nohup ignores SIGHUP. The commands that tests interrupt would inherit that.
for number, handler in ((signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, lambda *_: None)):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path_factory, monkeypatch):
    """So that no test finds a policy file by accident."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
