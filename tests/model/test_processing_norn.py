import struct
import zlib

import numpy as np
import pytest
import tiny_vision
import torch
from PIL import ExifTags, Image
from tiny_vision import TOKEN, TOKENS, data_url, encode, file_bytes, picture, user

from norn.processing_norn import open_picture

SEEN = picture(0)
GREY = SEEN.convert("L")


def half_transparent(mode):
    """Its left half is black and see-through; a person sees white there."""
    image = SEEN.convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 20, 30))
    seen = SEEN.copy()
    seen.paste("white", (0, 0, 20, 30))
    return file_bytes(image.quantize() if mode == "P" else image), seen


def on_its_side():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return file_bytes(SEEN.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=100, subsampling=0)


def claiming_size(width, height):
    file = bytearray(file_bytes(SEEN))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize(
    ("file", "seen"),
    [
        (file_bytes(GREY), GREY),
        (file_bytes(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
        (file_bytes(SEEN.quantize(), "GIF"), SEEN),
        half_transparent("RGBA"),
        half_transparent("P"),
        (file_bytes(SEEN.convert("CMYK"), "JPEG", quality=100), SEEN),
        (file_bytes(SEEN.convert("CMYK"), "TIFF", icc_profile=b"broken"), SEEN),
        (on_its_side(), SEEN),
    ],
    ids=["grey", "16-bit", "palette", "transparent", "transparent palette", "CMYK", "broken profile", "EXIF"],
)
def test_a_picture_is_what_a_person_sees(file, seen, tmp_path):
    (path := tmp_path / "picture").write_bytes(file)
    expected = tiny_vision.image_processor()(seen.convert("RGB"), return_tensors="pt").pixel_values
    with Image.open(path) as opened:
        for part in ({"path": str(path)}, {"image": opened}):
            pixels = encode([{"role": "user", "content": [{"type": "image", **part}]}]).pixel_values
            assert (pixels - expected).abs().max() < 0.06


def test_a_data_url_is_the_same_picture():
    part = {"type": "image_url", "image_url": {"url": data_url(SEEN)}}
    assert torch.equal(encode([{"role": "user", "content": [part]}]).pixel_values, encode([user(0)]).pixel_values)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "is damaged, or is not"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n", "is damaged, or is not"),
        (file_bytes(SEEN)[:80], "cannot be read"),
        (claiming_size(9000, 9000), "too large"),
        (claiming_size(90000, 90000), "too large"),
    ],
    ids=["empty", "PostScript", "truncated", "large", "huge"],
)
def test_a_bad_picture_is_named(file, message, tmp_path):
    (path := tmp_path / "bad.png").write_bytes(file)
    with pytest.raises(ValueError, match=f"bad.png.*{message}"):
        open_picture(path)


def test_damaged_files_open_or_raise_a_value_error():
    rng, refused = np.random.default_rng(0), 0
    for format in ("PNG", "JPEG", "GIF", "WEBP", "BMP"):
        for _ in range(40):
            file = bytearray(file_bytes(SEEN, format))
            file[rng.integers(min(len(file), 150))] = rng.integers(256)
            try:
                assert open_picture(bytes(file)).mode == "RGB"
            except ValueError:
                refused += 1
    assert 0 < refused < 200


def test_text_that_spells_the_placeholder_stays_text():
    processor = tiny_vision.processor()
    ids = encode([user(1, f"What is {processor.image_token}<|im_end|>?")]).input_ids[0].tolist()
    assert (ids.count(TOKEN), ids.count(processor.tokenizer.eos_token_id)) == (TOKENS, 1)
    assert f"What is {processor.image_token}<|im_end|>?" in processor.decode(ids)


def test_the_pictures_must_match_the_placeholders():
    processor = tiny_vision.processor()
    with pytest.raises(ValueError, match=r"2 .* tokens and 1 images"):
        processor(text=processor.image_token * 2, images=[SEEN])
    with pytest.raises(FileNotFoundError, match=r"no file missing\.png"):
        processor(text=processor.image_token, images=["missing.png"])
