import pytest
import tiny
import torch

from norn.scripts.train.muon import UnitaryMuon, polar


def exact_polar(matrix, rank=None):
    u, _, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    return (u[:, :rank] @ vh[:rank]).float()


@pytest.mark.parametrize("shape", [(128, 128), (200, 30), (30, 200), (1, 9)])
@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_a_full_rank_matrix_comes_out_orthogonal(shape, scale):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    factor = polar(matrix * scale)
    assert (torch.linalg.svdvals(factor) - 1).abs().max() < 1e-3
    assert tiny.relative_error(factor, exact_polar(matrix)) < 1e-3


@pytest.mark.parametrize("rank", [0, 1, 5])
def test_zero_singular_values_stay_zero(rank):
    torch.manual_seed(rank)
    matrix = torch.randn(40, rank) @ torch.randn(rank, 32)
    assert (polar(matrix) - exact_polar(matrix, rank)).abs().max() < 1e-3


def test_linear_layers_follow_the_rule_and_the_rest_follow_adamw():
    model, twin = tiny.model().train(), tiny.model().train()
    muon, adamw = UnitaryMuon(model, 0.01), torch.optim.AdamW(twin.parameters(), 0.01, (0.9, 0.95), weight_decay=0)
    weight = model.model.layers[0].mlp.up_proj.weight
    expected, momentum = weight.detach().clone(), 0
    for _ in range(3):
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            ours.grad = theirs.grad = torch.randn_like(ours)
        muon.step()
        adamw.step()
        momentum = 0.98 * momentum + weight.grad
        expected = (1 - 0.05 * 0.01) * expected - 0.01 * 0.2 * 128**0.5 * exact_polar(momentum)
    assert tiny.relative_error(weight, expected) < 1e-5
    for name in ("model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"):
        assert torch.equal(model.get_parameter(name), twin.get_parameter(name))
