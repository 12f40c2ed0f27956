"""The shipped projector and the shipped SmolVLM weights, on the real towers and donors."""

import random
import re
from pathlib import Path

import tiny
import torch
from transformers import AutoModelForImageTextToText

from norn.scripts.common.loading import load_norn, load_processor
from norn.scripts.lab.eval.vision.drawn import sign
from norn.scripts.vision import demo


def test_the_demo_describes_a_fresh_scene_and_finds_its_shape(tmp_path, monkeypatch, capsys):
    folder = Path(__file__).parents[2] / "models" / "norn-135m-vision"
    assert folder.is_dir(), "run `make models/norn-135m-vision` first"
    monkeypatch.chdir(tmp_path)
    demo.demo(str(folder), seed=0, device="cpu", dtype="float32")
    truth, answers = capsys.readouterr().out.split("\n", 1)
    colour, shape, side = re.search(r"scene: (\w+) (\w+), (\w+)", truth).groups()
    assert f"{colour} {shape}" in answers
    assert f"on the {side}." in answers
    assert float(re.search(r"by (\S+) \(IoU", answers)[1]) > 0.25
    assert (tmp_path / demo.DRAWN).is_file()


@torch.no_grad()
def test_smolvlm_gives_its_donors_logits_and_reads_a_sign_again_after_a_long_text():
    folder, item = str(Path(__file__).parents[2] / "models" / "norn-smolvlm"), sign(random.Random(7))
    model, processor = load_norn(folder, "cpu", "float32", sliding_window=256), load_processor(folder)
    processor.image_processor.do_image_splitting = False  # nine tiles would take half a minute

    def encode(*turns):
        messages = [
            each
            for turn in turns
            for each in ({"role": "user", "content": turn}, {"role": "assistant", "content": "OK."})
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template(messages[:-1], **options)

    shown = [{"type": "image", "image": item.picture}, {"type": "text", "text": "Keep this."}]
    donor = AutoModelForImageTextToText.from_pretrained(model.config.donor, dtype=torch.float32)
    assert tiny.relative_error(model(**encode(shown)).logits, donor(**encode(shown)).logits) < 1e-4
    inputs = encode(shown, "The tide came in, and the boats rose with it. " * 30, "What does the sign say?")
    output = model.generate(**inputs, max_new_tokens=12, do_sample=False, return_dict_in_generate=True)
    assert [source["picture"] for source in output.sources[0]] == [1]
    assert item.is_answered_by(processor.decode(output.sequences[0, inputs.input_ids.shape[1] :]))
