import pytest
import tiny
import torch

from norn.scripts.lab.bench import memory

CPU = torch.device("cpu")


def test_the_peak_counts_what_is_held_at_once():
    def work():
        held = torch.empty(250_000)
        for _ in range(3):
            held.copy_(torch.empty(500_000)[::2])

    assert memory.peak_bytes(work, CPU) == 3_000_000


@pytest.mark.parametrize("settings", memory.SETTINGS)
def test_counting_from_two_layers_agrees_with_the_whole_model(settings):
    config = tiny.model(num_hidden_layers=5, vocab_size=3 * memory.SAMPLE_VOCABULARY).config
    counted, whole = (way(config, settings, CPU, 256) for way in (memory.count_from_sample, memory.measure_whole))
    assert counted["cache"] == whole["cache"]
    assert counted["weights"] == pytest.approx(whole["weights"], rel=0.01)
    if settings == "plain":  # the CPU unpacks a quantised head whole, which in a tiny model outweighs the rest
        assert counted["activations"] == pytest.approx(whole["activations"], rel=0.15)
