import math

import options
import pytest
import tiny
import torch

from norn.layout_norn import plan_layout
from norn.positions_norn import locate_tokens


@torch.no_grad()
def test_the_output_mixes_the_layers_and_a_halted_token_is_padding_to_deeper_ones():
    backbone, ids = options.model("early-exit", num_hidden_layers=5).model.train(), tiny.ids(40)
    hidden, running, states = backbone.embed_tokens(ids), list(range(40)), [[] for _ in range(40)]
    asked, depths = [[] for _ in range(40)], {}
    for depth, layer in enumerate(backbone.layers, 1):
        tokens = locate_tokens(torch.zeros(1, dtype=torch.long), len(running), None, None, fresh=True)
        layout = plan_layout(backbone.rotary_emb, tokens, hidden.dtype, step=False)
        hidden[:, running] = layer(hidden[:, running], layout, None, None)[0]
        for t in set(running) - set(depths):
            states[t].append(hidden[0, t].clone())
            asked[t].append(backbone.halting(hidden[0, t]).item())
            if depth == 5 or (depth >= 2 and sum(asked[t]) >= 0.99):
                depths[t], asked[t][-1] = depth, 1 - sum(asked[t][:-1])
        running = [t for t in running if t not in depths or t < backbone.config.num_sinks]
    assert len(set(depths.values())) > 2

    outputs = backbone(ids)
    expected = torch.stack([torch.tensor(p) @ torch.stack(h) for p, h in zip(asked, states, strict=True)])
    assert tiny.relative_error(outputs.last_hidden_state[0], backbone.norm(expected)) < 1e-5
    assert outputs.auxiliary_loss[0].tolist() == pytest.approx([0.001 * (depths[t] + asked[t][-1]) for t in range(40)])


@torch.no_grad()
def test_batch_mates_do_not_change_a_row():
    model, ids = options.model("early-exit"), tiny.ids(70, rows=4)
    assert (model(ids).logits[:1] - model(ids[:1]).logits).abs().max() < 1e-5


@torch.no_grad()
def test_deep_layers_compute_only_the_sinks_once_all_have_halted():
    model, widths = options.model("early-exit"), []
    model.model.halting.weight.zero_()
    model.model.halting.bias.fill_(math.log(0.6 / 0.4))
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    cache = model(tiny.ids(30, rows=2)).cache
    model(tiny.ids(1, rows=2), cache=cache)
    assert widths == [30, 30, 2, 2, 1, 1]
    assert cache.positions.tolist() == [[31, 31, 2, 2]] * 2
