"""The kernels run on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import scans
import torch
import tritons
from tiny import relative_error
from tritons import GPUS, INTERPRETED

from norn import NornConfig, titans_hrr, titans_hrr_scan
from norn.titans_hrr_layer import HRRMemory

fused = pytest.importorskip("norn.fused_titans_hrr")

DEVICE = "cuda" if GPUS else "cpu"


def kernels(q, k, v, retention, scale, state, unit_keys, in_place=False):
    return fused.fused_scan(q, k, v, retention, scale, state, titans_hrr_scan.SOFTNESS * unit_keys, in_place)


def inputs(*args, **kwargs):
    return scans.inputs(*args, device=DEVICE, **kwargs)


class TestKernels:
    __test__ = bool(GPUS or INTERPRETED)

    @pytest.mark.parametrize(
        ("batch", "length", "width", "copies", "unit_keys"),
        [(2, 65, 16, 2, True), (1, 63, 32, 1, False), (1, 9, 7, 4, False), (1, 32, 2, 1, True), (1, 1, 16, 2, True)],
    )
    def test_outputs_and_every_gradient_match_the_loop(self, batch, length, width, copies, unit_keys):
        scans.assert_matches_loop(kernels, inputs(length, width, copies, batch), unit_keys)

    @pytest.mark.parametrize(("width", "copies"), [(80, 1), (96, 1), (97, 2), (256, 1), (512, 1)])
    def test_awkward_widths(self, width, copies):
        scans.assert_matches_loop(kernels, inputs(5, width, copies, batch=1, heads=1), True)

    @pytest.mark.parametrize("copies", [1, 2])
    def test_time_split_into_segments(self, copies, monkeypatch):
        monkeypatch.setattr(fused, "SEGMENT_CHUNKS", 2)
        scans.assert_matches_loop(kernels, inputs(131, 8, copies, batch=1), True)

    def test_non_contiguous_inputs(self):
        scans.assert_matches_loop(kernels, [scans.strided(x) for x in inputs(5, 8)], True)

    def test_retention_of_exactly_zero_and_one(self):
        tensors = inputs(35, 8, batch=1)
        tensors[3] = (tensors[4] > 0.1).float()
        scans.assert_matches_loop(kernels, tensors, False)

    @pytest.mark.parametrize("copies", [1, 2])
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16][: 2 if GPUS else 1])  # no bf16 in the interpreter
    def test_half_precision(self, dtype, copies):
        tensors = inputs(19, 16, copies, batch=1, dtype=dtype)
        scans.assert_matches_loop(kernels, tensors, True, tolerance=2 * torch.finfo(dtype).eps)

    @pytest.mark.parametrize(("width", "copies", "unit_keys"), [(16, 1, False), (33, 11, True), (64, 8, True)])
    @pytest.mark.parametrize("layout", [torch.clone, scans.strided])
    def test_the_step_overwrites_the_state_only_when_asked(self, width, copies, unit_keys, layout):
        *token, state = map(layout, inputs(1, width, copies))
        expected = titans_hrr_scan.loop(*token, state, unit_keys)
        for in_place in (False, True):
            actual = kernels(*token, state, unit_keys, in_place)
            assert (actual[1] is state) == in_place
            assert max(map(relative_error, actual, expected)) < 1e-5

    def test_only_the_inputs_and_chunk_end_states_are_saved(self):
        *sequences, state = tensors = inputs(64, 8, 2, batch=1, heads=1)
        assert scans.saved_bytes(kernels, tensors) == sum(x.nbytes for x in sequences) + 2 * state.nbytes


@pytest.mark.skipif(GPUS or INTERPRETED, reason="they ran in this process")
def test_the_kernels_in_the_interpreter():
    tritons.run_interpreted(f"{__file__}::TestKernels")


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(
    ("capability", "dtype", "heads", "width", "copies"),
    [
        (89, torch.bfloat16, 16, 256, 1),
        (90, torch.bfloat16, 16, 256, 1),
        (89, torch.float32, 3, 97, 5),
        (90, torch.bfloat16, 2, 64, 16),
    ],
)
def test_every_launch_compiles_within_registers_and_shared_memory(
    capability, dtype, heads, width, copies, monkeypatch, tmp_path
):
    binaries = tritons.compile_instead_of_running(capability, monkeypatch)
    monkeypatch.setattr(fused, "SEGMENT_CHUNKS", 1)
    scans.outputs_and_gradients(kernels, scans.inputs(65, width, copies, 1, heads, dtype), copies > 1)
    for length in (1, 65):
        kernels(*scans.inputs(length, width, copies, 1, heads, dtype), copies > 1)

    expected = {"sweep_kernel", "backward_kernel", "step_kernel"} | ({"read_kernel"} if copies > 1 else set())
    assert {binary.name for binary in binaries.values()} == expected
    for binary in binaries.values():
        used = tritons.resources(binary, tmp_path)
        print(binary.name, used)  # shown by pytest -s
        assert used["spilled"] <= (16 if dtype == torch.float32 else 0), (binary.name, used)
        assert used["shared"] <= tritons.SM_89_SHARED_BYTES, binary.name


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
class TestOnAGpu:
    def test_the_layer_takes_the_kernels_and_equals_the_cpu(self, monkeypatch):
        launched, launch = [], fused._launch
        monkeypatch.setattr(fused, "_launch", lambda *args, **kw: (launched.append(args[0]), launch(*args, **kw)))
        torch.manual_seed(0)
        layer, x = HRRMemory(NornConfig(memory_prior=True)), torch.randn(2, 1500, 576)
        mask, starts = torch.rand(2, 1500) > 0.1, torch.rand(2, 1500) < 0.002
        expected, _ = layer(x, None, mask, starts)
        actual, state = layer.cuda()(x.cuda(), None, mask.cuda(), starts.cuda())
        assert fused.read_kernel in launched
        assert relative_error(actual.cpu(), expected) < 1e-4
        launched.clear()
        with torch.no_grad():
            layer(x[:, :1].cuda(), state, in_place=True)
        assert launched == [fused.step_kernel]

    @pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
    def test_tensors_on_the_second_gpu(self):
        scans.assert_matches_loop(kernels, scans.inputs(65, 16, 3, device="cuda:1"), True)

    def test_more_rows_than_a_second_grid_axis_holds(self):
        scans.assert_matches_loop(kernels, inputs(3, 2, batch=70_000), True)

    def test_retention_keeps_its_precision_in_bf16(self):
        zeros, gate = torch.zeros(1, 4096, 1, 16, device="cuda").bfloat16(), torch.full((1, 4096, 1), 0.9999).cuda()
        _, state = titans_hrr(zeros, zeros, zeros, gate, gate, torch.ones(1, 1, 9, dtype=torch.complex64).cuda())
        assert state.real.mean().item() == pytest.approx(0.664, abs=1e-3)

    def test_more_than_two_to_the_31_elements(self):
        if torch.cuda.mem_get_info()[0] < 10 * 2**30:
            pytest.skip("needs 10 GiB of GPU memory")
        x = torch.randn(1, 2**19 + 65, 16, 256, dtype=torch.bfloat16, device="cuda")
        gate, state = torch.full(x.shape[:3], 0.5, device="cuda"), torch.zeros(1, 16, 2, 1, 129, device="cuda")
        reads, last = kernels(x, x, x, gate, gate, state, False)
        expected = titans_hrr_scan.loop(*(part[:, -128:] for part in (x, x, x, gate, gate)), state, False)
        assert relative_error(reads[:, -64:].float(), expected[0][:, -64:]) < 1e-2
        assert relative_error(last, expected[1]) < 1e-4
