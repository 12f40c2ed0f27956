import psutil
import pytest


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    up = [name for name, interface in psutil.net_if_stats().items() if interface.isup]
    assert up == ["lo"], "run these through tests/product/test_sealed.py"
