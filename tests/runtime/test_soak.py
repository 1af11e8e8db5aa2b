import sys

import pytest
from helpers import ROOT, run_python


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_short_soak():
    done = run_python(ROOT / "tests/stress/soak.py", 600)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    for ending in ("tool_calls", "cancelled", "connection", "truncated", "provider", "overloaded"):
        assert f"'{ending}'" in done.stdout
