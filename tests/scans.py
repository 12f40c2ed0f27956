"""Checks any path of the scan against the plain loop, run in float64."""

import torch
from tiny import relative_error

from norn.scripts.lab.bench import kernel
from norn.titans_hrr_scan import loop

NAMES = ("reads", "state", "dq", "dk", "dv", "d retention", "d scale", "d state")


def inputs(length, width, copies=1, batch=2, heads=2, dtype=torch.float32, device="cpu", seed=0):
    """q, k, v, retention, scale, state. The first head forgets at once and the others hardly at all."""
    torch.manual_seed(seed)
    q, k, v = torch.randn(3, batch, length, heads, width).to(dtype)
    forgetting = torch.rand(batch, length, heads)
    forgetting[:, :, 1:] *= 0.01
    state = torch.randn(batch, heads, 2, copies, width // 2 + 1)
    return [x.to(device) for x in (q, k, v, 1 - forgetting, torch.rand(batch, length, heads), state)]


def strided(x):
    """The same values with the strides reversed."""
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def outputs_and_gradients(path, tensors, unit_keys):
    leaves = [x.detach().requires_grad_() for x in tensors]
    outputs = path(*leaves, unit_keys)
    seeded = torch.Generator().manual_seed(1)
    weights = [torch.randn(out.shape, generator=seeded).to(out) for out in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, weights)]


def assert_matches_loop(path, tensors, unit_keys, tolerance=1e-4):
    expected = outputs_and_gradients(loop, [x.double() for x in tensors], unit_keys)
    actual = outputs_and_gradients(path, tensors, unit_keys)
    with torch.no_grad():
        inference = path(*tensors, unit_keys)
    for results in (actual, inference):
        for name, ours, theirs in zip(NAMES, results, expected, strict=False):
            assert relative_error(ours.double(), theirs) < tolerance, name


def token_by_token(step):
    """Makes a path of a function of one token."""

    def path(q, k, v, retention, scale, state, unit_keys):
        reads = []
        for token in zip(*(x.split(1, 1) for x in (q, k, v, retention, scale)), strict=True):
            read, state = step(*token, state, unit_keys)
            reads.append(read)
        return torch.cat(reads, 1), state

    return path


def saved_bytes(path, tensors):
    return kernel.saved_bytes(lambda: path(*(x.clone().requires_grad_() for x in tensors), True))
