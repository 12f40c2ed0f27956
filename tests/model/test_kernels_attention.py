import pytest
import tiny
import torch

from norn.kernels_norn import Part, attend
from norn.layout_norn import as_bias


def part(queries, keys, bias_heads):
    q, k, v = (torch.randn(2, *shape, 8, requires_grad=True) for shape in ((6, queries), (3, keys), (3, keys)))
    visible = torch.rand(2, bias_heads, queries, keys) < 0.6
    visible[0, :, 0] = bias_heads == 1  # one query sees nothing in the bank
    return Part(q, k, v, as_bias(visible, torch.float32))


@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize("dropout", [0.0, 1e-12], ids=["merged", "twice the width"])
def test_outputs_and_gradients_are_those_of_one_plain_softmax(queries, dropout):
    torch.manual_seed(0)
    parts = part(queries, 21, 1), part(queries, 13, 3)
    scores = [q.unflatten(1, (3, 2)) @ k[:, :, None].mT / 8**0.5 + bias[:, :, None] for q, k, _, bias in parts]
    expected = (torch.cat(scores, 4).softmax(4) @ torch.cat([each.values for each in parts], 2)[:, :, None]).flatten(
        1, 2
    )
    actual, inputs, upstream = attend(*parts, dropout), [*parts[0][:3], *parts[1][:3]], torch.randn_like(expected)
    assert tiny.relative_error(actual, expected) < 1e-5
    for ours, theirs in zip(*(torch.autograd.grad(out, inputs, upstream) for out in (actual, expected)), strict=True):
        assert tiny.relative_error(ours, theirs) < 1e-5
