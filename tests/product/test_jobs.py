import torch

from norn.scripts.common.jobs import Checkpoint, digest


def test_a_checkpoint_gives_its_state_back_to_its_own_job_only(tmp_path):
    path, state = tmp_path / "job.safetensors", {"moments": {0: torch.arange(3.0)}, "betas": (0.9, None), "done": []}
    assert Checkpoint(path, digest({"a": 1, "b": 2})).load() is None
    Checkpoint(path, digest({"a": 1, "b": 2})).save(state)
    loaded = Checkpoint(path, digest({"b": 2, "a": 1})).load()
    assert loaded.pop("moments")[0].tolist() == [0, 1, 2] and loaded == {"betas": (0.9, None), "done": []}
    assert Checkpoint(path, digest({"a": 1, "b": 3})).load() is None
