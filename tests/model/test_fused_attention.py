"""The kernels run on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import tiny
import torch
import tritons
from tritons import GPUS, INTERPRETED

from norn import NornCache, kernels_norn, layout_norn
from norn.kernels_norn import Part

fused = pytest.importorskip("norn.fused_attention")

DEVICE = "cuda" if GPUS else "cpu"


class TestKernels:
    __test__ = bool(GPUS or INTERPRETED)

    @pytest.fixture(autouse=True)
    def attention_in_triton(self, monkeypatch):
        monkeypatch.setattr(layout_norn, "runs_triton", lambda _: True)
        monkeypatch.setattr(kernels_norn, "FAILED", set())
        yield
        assert not kernels_norn.FAILED

    @pytest.mark.parametrize(
        "config",
        [{"slot_shares": [1.0, 4.0]}, {"num_sinks": 0, "num_slots": 0}, {"head_dim": 24, "sliding_window": 40}],
        ids=["divided slots", "window alone", "odd width"],
    )
    @torch.no_grad()
    def test_padded_and_packed_rows_are_read_as_in_pytorch(self, config, monkeypatch):
        monkeypatch.setattr(layout_norn, "FUSED_BLOCK", 150)
        model = tiny.model(**config, num_attention_heads=2, num_key_value_heads=2 - ("head_dim" in config)).to(DEVICE)
        ids, mask = tiny.ids(200, 2).to(DEVICE), torch.rand(2, 200).to(DEVICE) < 0.9
        positions = (torch.rand(2, 200) > 0.01).long().to(DEVICE)

        def read(use_kernels):
            model.config.use_kernels, cache = use_kernels, NornCache()
            pieces = zip(*(each.split([5, 195], 1) for each in (ids, mask, positions)), strict=True)
            return torch.cat([model(*piece, cache=cache).logits for piece in pieces], 1)[mask], cache

        (actual, ours), (expected, theirs) = read(True), read(False)
        assert tiny.relative_error(actual, expected) < 1e-4
        tiny.assert_same_state(ours, theirs)

    @pytest.mark.skipif(not GPUS, reason="too slow for the interpreter, which also has no bf16")
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    @torch.no_grad()
    def test_full_size_heads_in_half_precision(self, dtype):
        sizes = {"head_dim": 128, "sliding_window": 512, "num_slots": 512, "num_hidden_layers": 1, "memory_layers": []}
        model, ids = tiny.model(**sizes, slot_horizon=4000).cuda().to(dtype), tiny.ids(3333, 2).cuda()
        actual = model(ids)
        model.config.use_kernels = False
        expected = model(ids)
        assert tiny.relative_error(actual.logits.float(), expected.logits.float()) < 4 * torch.finfo(dtype).eps
        assert torch.equal(*(out.cache.kept_positions(0).sort().values for out in (actual, expected)))


@pytest.mark.skipif(GPUS or INTERPRETED, reason="they ran in this process")
def test_the_kernels_in_the_interpreter():
    tritons.run_interpreted(f"{__file__}::TestKernels")


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(("capability", "dtype"), [(89, torch.bfloat16), (90, torch.bfloat16), (89, torch.float32)])
def test_every_launch_compiles_within_shared_memory(capability, dtype, monkeypatch, tmp_path):
    binaries = tritons.compile_instead_of_running(capability, monkeypatch)
    q, k, spans = (
        torch.ones(1, 8, 70, 128, dtype=dtype),
        torch.ones(1, 2, 99, 128, dtype=dtype),
        torch.ones(1, 2, 99).int(),
    )
    fused.attend_in_spans(Part(q, k, k, spans), Part(q, k, k, fused.evict(torch.ones(1, 2, 99).long(), spans, 9)))
    assert {binary.name for binary in binaries.values()} == {"attention_kernel", "evict_kernel"}
    for binary in binaries.values():
        used = tritons.resources(binary, tmp_path)
        assert used["shared"] <= tritons.SM_89_SHARED_BYTES, binary.name
        assert dtype == torch.float32 or not used["spilled"], binary.name
