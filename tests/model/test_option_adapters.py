import options
import torch


@torch.no_grad()
def test_only_surprising_tokens_are_computed_and_changed():
    adapters, computed = options.model("adapters").model.layers[1].memory.adapters, []
    adapters.in_proj.register_forward_pre_hook(lambda _, args: computed.append(len(args[0])))
    surprise = torch.tensor([[0.1, 0.9, 0.5, 0.52, 0.3]]).unsqueeze(2).expand(-1, -1, 2)
    changed = adapters(torch.randn(1, 5, 64), surprise).any(2)
    assert changed.tolist() == [[False, True, False, True, False]]
    assert computed == [2]
