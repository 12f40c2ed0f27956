from functools import partial
from pathlib import Path

import pytest
import tiny
from huggingface_hub import cached_assets_path


@pytest.fixture(scope="session", autouse=True)
def assets_kept_apart(tmp_path_factory):
    """Noted donors and compiled programs stay out of the cache of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", folder := str(tmp_path_factory.mktemp("assets")))
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", folder)
        patch.setattr("norn.decoding_programs.cached_assets_path", partial(cached_assets_path, assets_dir=folder))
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
