import options
import pytest
import tiny
import torch

from norn import NornCache


def test_training_adds_the_energy_and_does_not_move_its_target():
    model, ids = options.model("critic"), tiny.ids(20)
    hidden, plain = model.model(ids).last_hidden_state.detach().requires_grad_(), model(ids, labels=ids).loss
    energy = (hidden[:, 1:] - model.model.critic.next_proj(hidden[:, :-1])).square().mean()
    assert (model.train()(ids, labels=ids).loss - plain).item() == pytest.approx(0.01 * energy.item(), rel=1e-3)
    model.model.critic.loss(hidden).sum().backward()
    assert hidden.grad[0, 0].any() and not hidden.grad[0, -1].any()


@torch.no_grad()
def test_sampling_keeps_the_best_candidate_and_the_losers_leave_no_trace(monkeypatch):
    model, ids, drawn = options.model("critic", critic_weight=5.0), tiny.ids(24, rows=2), []
    mask = (torch.arange(24) >= torch.tensor([[0], [5]])).long()
    multinomial = torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda *a, **k: drawn.append(multinomial(*a, **k)) or drawn[-1])
    settings = {"do_sample": True, "temperature": 0.7, "top_k": 0, "max_new_tokens": 6, "eos_token_id": None}
    sequences = model.generate(ids, attention_mask=mask, cache=(cache := NornCache()), **settings)

    overruled = 0
    for row, skipped in enumerate((0, 5)):
        for step, candidates in enumerate(each[row] for each in drawn if each.shape[1] == 4):
            tried = torch.cat([sequences[row, skipped : 24 + step].expand(4, -1), candidates[:, None]], 1)
            hidden = model.model(tried).last_hidden_state
            chances = (model.lm_head(hidden[0, -2]) / 0.7).log_softmax(0)[candidates]
            best = (chances - 5.0 * model.model.critic(hidden[:, -2], hidden[:, -1])).argmax()
            assert sequences[row, 24 + step] == candidates[best]
            overruled += best != chances.argmax()
        tiny.assert_same_state(cache.select([row]), model(sequences[row, None, skipped:-1]).cache)
    assert overruled


def test_sampling_without_a_cache_is_refused():
    with pytest.raises(ValueError, match="use_cache=True"):
        options.model("critic").generate(tiny.ids(4), do_sample=True, use_cache=False, max_new_tokens=1)
