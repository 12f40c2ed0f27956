"""A small Norn, trained from scratch, recalls pairs that only its memory can reach."""

import torch
import torch.nn.functional as F

from norn import NornConfig, NornForCausalLM

VOCABULARY, WINDOW, LAYERS = 256, 4, 2
GAP = WINDOW * LAYERS  # more than attention can bridge
STEPS, TOKENS_A_STEP = 350, 1024


def pairs_then_questions(rows, pairs, generator):
    """key value key value ... a gap ... the same pairs in another order. Also the values of the second half."""
    half = VOCABULARY // 2
    keys = 1 + torch.rand(rows, half - 1, generator=generator).argsort(1)[:, :pairs]
    stored = torch.stack([keys, torch.randint(half, VOCABULARY, keys.shape, generator=generator)], 2)
    asked = stored.take_along_dim(torch.rand(rows, pairs, 1, generator=generator).argsort(1), 1)
    return torch.cat([F.pad(stored.flatten(1), (0, GAP)), asked.flatten(1)], 1), asked[:, :, 1]


def answer_logits(model, ids, pairs):
    return model(ids, use_cache=False, logits_to_keep=torch.arange(2 * pairs + GAP, ids.shape[1], 2)).logits


@torch.no_grad()
def recall(model, pairs):
    ids, answers = pairs_then_questions(64, pairs, torch.Generator().manual_seed(1000))
    return (answer_logits(model, ids, pairs).argmax(-1) == answers).float().mean().item()


def trained():
    torch.manual_seed(0)
    config = NornConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=LAYERS,
        num_attention_heads=1,
        head_dim=16,
        sliding_window=WINDOW,
        num_sinks=0,
        num_slots=0,
        memory_copies=32,
        tie_word_embeddings=True,
    )
    model, generator = NornForCausalLM(config), torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 4e-3, STEPS, pct_start=0.1, anneal_strategy="linear", cycle_momentum=False
    )
    for step in range(STEPS):
        pairs = min(32, 4 + 48 * step // STEPS)
        ids, answers = pairs_then_questions(TOKENS_A_STEP // (4 * pairs + GAP), pairs, generator)
        F.cross_entropy(answer_logits(model, ids, pairs).flatten(0, 1), answers.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval()


def test_two_layers_learn_to_recall_32_pairs_past_the_window():
    model = trained()
    score = recall(model, 32)
    print(f"recall of 32 pairs: {score:.3f}")  # shown by pytest -s
    assert score >= 0.95
    model.model.layers[1].memory = None
    assert recall(model, 32) < 0.05
