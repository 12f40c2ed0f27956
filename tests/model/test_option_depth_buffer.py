import options
import tiny
import torch
import torch.nn.functional as F


@torch.no_grad()
def test_a_layer_reads_the_stored_inputs_of_earlier_layers():
    backbone, reads = options.model("depth-buffer", num_hidden_layers=5).model, []
    for layer in backbone.layers[1:]:
        layer.depth_read.register_forward_hook(lambda _, args, out: reads.append((args[1][0, -1], out[0, -1])))
    inputs = F.rms_norm(torch.stack(backbone(tiny.ids(9), output_hidden_states=True).hidden_states)[:, 0, -1], [64])
    assert [len(stored) for stored, _ in reads] == [1, 1, 2, 2]
    read, x, stored = backbone.layers[4].depth_read, inputs[4], inputs[[0, 2]]
    expected = (stored @ (x * read.query) / 8).softmax(0) @ stored * (x @ read.gate).sigmoid() * read.gain
    assert tiny.relative_error(reads[-1][1], expected) < 1e-4
