from pathlib import Path

import pytest
import tiny


@pytest.fixture(scope="session", autouse=True)
def donors_noted_apart(tmp_path_factory):
    """Not in the cache of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", folder := str(tmp_path_factory.mktemp("assets")))
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", folder)
        patch.setenv("NORN_COMPILE", "0")  # the tests of compiling turn it on
        yield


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
