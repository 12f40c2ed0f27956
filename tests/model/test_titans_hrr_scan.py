import random

import pytest
import scans
import torch
import torch.nn.functional as F
from tiny import relative_error

from norn import titans_hrr
from norn.memory_layer import CHUNK
from norn.titans_hrr_scan import chunked, from_spectrum, loop, pack, step, to_spectrum

stepped = scans.token_by_token(lambda *args: step(*args, in_place=False))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def without_transforms(q, k, v, retention, scale, state):
    """The published recurrence as circular convolution and correlation."""
    width = q.shape[-1]
    place = torch.arange(width, device=q.device)
    difference = (place[:, None] - place) % width
    memory, reads = torch.fft.irfft(state, width), []
    for t in range(q.shape[1]):
        reads.append(torch.einsum("bhj,bhji->bhi", memory, q[:, t][..., difference]))
        bound = torch.einsum("bhij,bhj->bhi", k[:, t][..., difference], v[:, t])
        memory = retention[:, t, :, None] * memory + scale[:, t, :, None] * bound
    return torch.stack(reads, 1), torch.fft.rfft(memory)


@pytest.mark.parametrize("width", [2, 7, 16, 97])
def test_the_transforms_are_the_packed_rfft_and_its_inverse(width):
    x = torch.randn(3, width)
    assert relative_error(to_spectrum(x), pack(torch.fft.rfft(x), width)) < 1e-6
    assert relative_error(from_spectrum(to_spectrum(x)), x) < 1e-6


@pytest.mark.parametrize("path", [chunked, stepped])
@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_match_the_loop(path, seed):
    draw = random.Random(seed)
    width = draw.randint(2, 40)
    tensors = scans.inputs(draw.randint(1, 100), width, draw.randint(1, width // 2 + 1), seed=seed)
    scans.assert_matches_loop(path, tensors, unit_keys=seed % 2 == 0)


@pytest.mark.parametrize("path", [chunked, stepped])
@pytest.mark.parametrize(("length", "width"), [(1, 80), (63, 96), (65, 97), (64, 256), (33, 512)])
def test_awkward_non_contiguous_shapes_match_the_loop(path, length, width):
    scans.assert_matches_loop(path, [scans.strided(x) for x in scans.inputs(length, width, 3)], True)


@pytest.mark.parametrize("path", [chunked, stepped])
def test_retention_of_exactly_zero_and_one_has_exact_gradients(path):
    tensors = scans.inputs(70, 8, 2)
    tensors[3] = (tensors[4] > 0.1).float()
    scans.assert_matches_loop(path, tensors, True)


def test_bf16_on_a_cpu_matches_the_loop():
    scans.assert_matches_loop(chunked, scans.inputs(65, 16, 2, dtype=torch.bfloat16), True, tolerance=1e-2)


def test_no_token_s_state_is_kept_for_the_backward_pass():
    one, many = (scans.saved_bytes(chunked, scans.inputs(8 * CHUNK, 64, copies)) for copies in (1, 32))
    assert many < 1.5 * one


def published_inputs(length, width, **options):
    *sequences, _ = scans.inputs(length, width, device=DEVICE, **options)
    return [*sequences, torch.fft.rfft(torch.randn_like(sequences[0][:, 0].float()))]


@pytest.mark.parametrize(("length", "width"), [(1, 8), (37, 7), (65, 16)])
def test_titans_hrr_is_circular_convolution_and_correlation(length, width):
    *sequences, _ = published_inputs(length, width)
    tensors = [*sequences, torch.randn_like(sequences[0][:, 0])]

    def in_time(op):
        def path(*args):
            y, state = op(*args[:5], torch.fft.rfft(args[5]))
            return y, torch.fft.irfft(state, width)

        return path

    actual = scans.outputs_and_gradients(in_time(titans_hrr), tensors, False)
    expected = scans.outputs_and_gradients(in_time(without_transforms), [x.double() for x in tensors], False)
    for name, ours, theirs in zip(scans.NAMES, actual, expected, strict=True):
        assert relative_error(ours, theirs) < 1e-4, name


def test_titans_hrr_continues_from_its_state_and_leaves_it_unchanged():
    *sequences, _ = published_inputs(37, 16)
    whole, last = titans_hrr(*sequences)
    state, reads = torch.zeros_like(last), []
    for piece in zip(*(x.split([1, 13, 0, 23], 1) for x in sequences), strict=True):
        given, before = state, state.clone()
        read, state = titans_hrr(*piece, given)
        reads.append(read)
        assert torch.equal(given, before)
    assert relative_error(torch.cat(reads, 1), whole) < 1e-5
    assert relative_error(state, last) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_titans_hrr_answers_in_its_input_s_dtype_with_a_complex64_state(dtype):
    tensors = published_inputs(40, 16, dtype=dtype)
    y, state = titans_hrr(*tensors)
    assert (y.dtype, state.dtype) == (dtype, torch.complex64)
    assert relative_error(y.float(), titans_hrr(*(x.float() for x in tensors[:5]), tensors[5])[0]) < 2e-2


def test_titans_hrr_names_wrong_shapes():
    q, k, v, retention, scale, state = published_inputs(3, 8)
    with pytest.raises(ValueError, match=r"two gates of \[B, T, H\], not .*\[2, 3\]"):
        titans_hrr(q, k, v, retention[..., 0], scale)
    with pytest.raises(ValueError, match=r"must be complex and \[2, 2, 5\]"):
        titans_hrr(q, k, v, retention, scale, state.real)


@pytest.mark.parametrize("path", [loop, chunked, stepped])
@pytest.mark.parametrize("copies", [1, 8])
def test_a_value_stored_under_a_unit_key_comes_back(path, copies):
    torch.manual_seed(0)
    key, value = torch.randn(2, 1, 1, 1, 256).expand(2, 1, 2, 1, 256)
    ones, blank = torch.ones(1, 2, 1), torch.zeros(1, 1, 2, copies, 129)
    reads, _ = path(key, key, to_spectrum(value), ones, ones, blank, True)
    assert not reads[:, 0].any()  # a token reads before it writes
    assert F.cosine_similarity(from_spectrum(reads[:, 1]), value[:, 0], dim=-1) > 0.99


def test_copies_average_out_crosstalk():
    torch.manual_seed(0)
    keys, values = torch.randn(1, 30, 1, 256), torch.randn(8192, 256)
    stored, writing = to_spectrum(values[:30]).view(keys.shape), (torch.arange(60) < 30).float().view(1, 60, 1)
    keys, stored = keys.repeat(1, 2, 1, 1), stored.repeat(1, 2, 1, 1)

    def recall(copies):
        reads, _ = chunked(keys, keys, stored, torch.ones(1, 60, 1), writing, torch.zeros(1, 1, 2, copies, 129), True)
        return ((from_spectrum(reads[0, 30:, 0]) @ values.T).argmax(1) == torch.arange(30)).float().mean()

    assert recall(1) < 0.5
    assert recall(8) == 1
