import options
import tiny
import torch
import torch.nn.functional as F


@torch.no_grad()
def test_the_dense_products_equal_a_sum_over_the_chosen_components():
    mlp, tokens = options.model("mixture").model.layers[0].mlp, 9 * torch.randn(5, 64)
    down, up = mlp.in_proj.weight.split(4), mlp.out_proj.weight.split(4, 1)
    for x, actual in zip(tokens, mlp(tokens), strict=True):
        (logits, chosen), strength = mlp.router(x).topk(3), mlp.strength_proj(x).sigmoid()
        mixed = sum(pi * up[j] @ (strength[j] * down[j] @ x) for pi, j in zip(logits.softmax(0), chosen, strict=True))
        g, u = mlp.gate_proj(x), mlp.up_proj(x)
        bounded = 4 * torch.tanh(g / 4) * torch.sigmoid(g) * 25 * torch.tanh(u / 25)
        assert tiny.relative_error(actual, mlp.down_proj(bounded) + mlp.gain * F.rms_norm(mixed, [64], eps=1e-6)) < 1e-5


def test_the_balance_loss_spreads_a_collapsed_router():
    mlp, x = options.model("mixture").model.layers[0].mlp, torch.randn(1, 400, 64) + 1
    optimizer = torch.optim.Adam(mlp.router.parameters(), 0.003)

    def busiest_share():
        return mlp.router(x).topk(3).indices.flatten().bincount().max() / 400

    assert busiest_share() > 0.7
    for _ in range(60):
        optimizer.zero_grad()
        mlp.imbalance(x, None).mean().backward()
        optimizer.step()
    assert busiest_share() < 0.5  # even is 3 / 8
