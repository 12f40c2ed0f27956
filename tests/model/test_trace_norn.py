import pytest
import tiny
import torch

from norn import NornCache
from norn.trace_norn import trace_memory


@pytest.mark.parametrize("second", [None, "delta"])
def test_the_trace_holds_the_gates_that_the_model_used_and_changes_nothing(second):
    model, ids, used = tiny.model(memory_layers=[0, 1], second_memory_type=second), tiny.ids(1100, rows=2), []
    trace = trace_memory(model, ids)
    for layer in model.model.layers:
        for memory in filter(None, (layer.memory, layer.second_memory)):
            assert not memory._forward_pre_hooks
            memory.gates.register_forward_hook(lambda module, args, gates: used.append(torch.stack(gates[:2])))
    with torch.no_grad():
        plain = model(ids)
    surprise, strength = torch.stack(used).mean((0, -1))
    assert tiny.relative_error(trace.surprise, surprise) < 1e-4
    assert tiny.relative_error(trace.strength, strength) < 1e-4
    assert tiny.relative_error(trace.logits, plain.logits[:, -1:]) < 1e-4
    assert trace.count_surprising(float(trace.surprise.median())) == 1100
    assert trace.state_bytes == plain.cache.nbytes


def test_tracing_token_by_token_gives_the_same_surprise():
    model, ids, cache = tiny.model(), tiny.ids(20), NornCache()
    steps = [trace_memory(model, token, cache=cache).surprise for token in ids.split(1, 1)]
    assert tiny.relative_error(torch.cat(steps, 1), trace_memory(model, ids).surprise) < 1e-4


def test_a_model_without_memory_is_refused():
    with pytest.raises(ValueError, match="no memory layers"):
        trace_memory(tiny.model(memory_layers=[]), tiny.ids(3))
