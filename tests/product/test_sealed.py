"""Runs tests/sealed/ in a network namespace that has only loopback.

Chromium looks for an IPv6 route to a public address whatever its flags say, and Ray has probes that a new release
could turn back on.
"""

import subprocess
import sys
from pathlib import Path

import pytest

SEALED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's network namespaces")
@pytest.mark.parametrize("name", ["page", "replicas", "training"])
def test_with_only_loopback(name, tmp_path):
    checks = Path(__file__).parents[1] / "sealed" / f"check_{name}.py"
    subprocess.run([*SEALED, sys.executable, "-m", "pytest", checks, "--basetemp", tmp_path / "inside"], check=True)
