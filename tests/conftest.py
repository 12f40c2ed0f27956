from pathlib import Path

import pytest
import tiny


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("norn"))


@pytest.fixture(scope="session")
def tiny_donor_folder(tmp_path_factory):
    return tiny.save(tiny.donor(), tmp_path_factory.mktemp("donor"))


@pytest.fixture(scope="session")
def demo_folder():
    folder = Path(__file__).parents[1] / "models" / "norn-135m"
    assert folder.is_dir(), "run `make models/norn-135m` first"
    return folder
