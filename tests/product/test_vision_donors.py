"""A donor that has vision keeps it, and its pictures are remembered."""

import shutil

import pytest
import tiny_vision
import torch
from serving import running
from tiny_vision import data_url, file_bytes, picture, user
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    pipeline,
)
from typer.testing import CliRunner

from norn import NornCache, NornForCausalLM
from norn.scripts.cli import app
from norn.scripts.common.loading import load_norn, load_processor

NOTED = {"role": "assistant", "content": "Noted."}
FILLER = {"role": "user", "content": "The river rose, and a sign of rain was seen by the miller. " * 12}
NEW = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def norn(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), input="", catch_exceptions=False)


def converted(factory, family):
    donor, out = tiny_vision.save_tiling_donor(factory.mktemp("donor"), family), factory.mktemp("norn") / "model"
    norn("convert", donor, out, "--calibration-tokens", 600, "--slots", 16, "--dtype", "float32")
    return donor, out


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return converted(tmp_path_factory, "idefics3")


@pytest.fixture(scope="module")
def model(folders):
    return load_norn(str(folders[1]), "cpu", "float32")


@pytest.fixture(scope="module")
def donor(folders):
    return AutoModelForImageTextToText.from_pretrained(folders[0])


@pytest.fixture(scope="module")
def processor(folders):
    return load_processor(str(folders[1]))


def encode(processor, conversations, **options):
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(conversations, **settings, processor_kwargs=options)


def reply(model, processor, messages):
    inputs = encode(processor, messages)
    return processor.decode(model.generate(**inputs, **NEW).sequences[0, inputs.input_ids.shape[1] :])


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
@torch.no_grad()
def test_inside_the_window_it_is_the_donor(family, folders, tmp_path_factory):
    source, out = folders if family == "idefics3" else converted(tmp_path_factory, family)
    wide = {
        "role": "user",
        "content": [{"type": "image", "image": picture(3, (90, 20))}, {"type": "text", "text": "So?"}],
    }
    conversations = [[user("Is", 1, "like", 2)], [wide]]
    own = Idefics3Processor.from_pretrained(source, image_processor=Idefics3ImageProcessorPil.from_pretrained(source))
    inputs = encode(own, conversations, padding=True)
    torch.testing.assert_close(dict(encode(load_processor(str(out)), conversations, padding=True)), dict(inputs))
    real = inputs.attention_mask.bool()
    for options in ({}, {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}):
        pair = (
            NornForCausalLM.from_pretrained(out, **options),
            AutoModelForImageTextToText.from_pretrained(source, **options),
        )
        torch.testing.assert_close(*(each(**inputs).logits[real] for each in pair), rtol=1e-4, atol=1e-4)


def test_the_pipeline_chat_and_both_protocols_answer_as_the_donor(folders, model, donor, processor, tmp_path):
    expected, greedy = reply(donor, processor, [user(1, "What?")]), {"max_new_tokens": 6, "do_sample": False}
    assert type(AutoProcessor.from_pretrained(folders[1], trust_remote_code=True)).__name__ == "NornTilingProcessor"
    describe = pipeline("image-text-to-text", str(folders[1]), trust_remote_code=True)
    assert (
        describe(text=[user(1, "What?")], return_full_text=False, generate_kwargs=greedy)[0]["generated_text"]
        == expected
    )
    picture(1).save(path := tmp_path / "one.png")
    options = "--max-tokens", 6, "--temperature", 0, "--dtype", "float32"
    assert norn("chat", folders[1], "--image", path, "--prompt", "What?", *options).stdout.strip() == expected.strip()
    with running(model=model, tokenizer=processor.tokenizer, processor=processor) as served:
        parts = [{"type": "image_url", "image_url": {"url": data_url(picture(1))}}, {"type": "text", "text": "What?"}]
        answer = served.openai.chat.completions.create(
            model="any", messages=[{"role": "user", "content": parts}], max_tokens=6, temperature=0
        )
        assert answer.choices[0].message.content == expected.strip()
        limits = {"num_predict": 6, "temperature": 0}
        answer = served.ollama.generate("any", "What?", images=[file_bytes(picture(1))], options=limits)
        assert answer.response == expected.strip()


def shown(*turns):
    return [message for turn in turns for message in (user(*turn), NOTED)]


ALBUM = shown(
    (1, "From the bakery on Quay Street."), ("File: map_07.png\n", 2, "File: cat.jpg\n", 3), ("Page 12: ", 4), (5,)
)


@pytest.mark.parametrize(
    ("said", "pictures"),
    [
        (["What is in picture 3?"], [3]),
        (["Describe image number two."], [2]),
        (["What does the fourth photo show?"], [4]),
        (["Is the 1st picture dark?"], [1]),
        (["What is in the last picture?"], [5]),
        (["Compare pictures 2 and 5."], [2, 5]),
        (["What is on page 12?"], [4]),
        (["Is MAP_07.PNG old?"], [2]),
        (["What is in bread.png?"], [1]),
        (["What is in the photo from the bakery?"], [1]),
        (["Which bakery is on Quay Street?"], [1]),
        (["What does the sign say?"], [5]),
        (["What is in picture 2?", "And what colour is it?"], [2]),
        (["What is in picture 2?", "Is the picture old?"], [2]),
        (["What is in picture 9?"], []),
        (["What is the capital of France?"], []),
        (["What was the first thing that rose?"], []),
        (["Who saw the sign of rain?"], []),
        (["What is in picture 2?", "What was seen by the miller?"], []),
    ],
)
def test_a_question_points_to_a_picture(said, pictures, model, processor):
    messages = [*ALBUM, FILLER, NOTED, *shown(*((text,) for text in said))[:-1]]
    [sources] = model.generate(**encode(processor, messages), **NEW | {"max_new_tokens": 1}).sources
    assert [source["picture"] for source in sources if "picture" in source] == pictures


@pytest.mark.parametrize(("ordinal", "seed"), [("first", 7), ("second", 8)])
def test_a_reread_picture_is_answered_as_if_it_were_shown_alone(ordinal, seed, model, donor, processor):
    question = f"What is in the {ordinal} picture?"
    inputs = encode(
        processor, [[*ALBUM, FILLER, NOTED, user(7, 8, question)], [user("Hello")]], padding=True, padding_side="left"
    )
    ours, theirs = model.generate(**inputs, **NEW), donor.generate(**encode(processor, [user(seed, question)]), **NEW)
    torch.testing.assert_close(ours.logits[0][:1], theirs.logits[0], rtol=0, atol=2e-2)  # pictures are kept in bf16
    assert ours.sources[1] == []


@torch.no_grad()
def test_the_archive_keeps_the_latest_pictures_in_a_fixed_size_and_saves_them(folders, processor, tmp_path):
    model = load_norn(str(folders[1]), "cpu", "float32", archive_picture_tokens=100)
    inputs = encode(processor, [*ALBUM, FILLER, NOTED, user("Is picture 2 like picture 5?")])
    cache = model(
        inputs.input_ids[:, :-1], pixel_values=inputs.pixel_values, logits_to_keep=1, prefill_chunk_size=7
    ).cache
    assert 90 * 128 <= sum(len(tokens) for _, tokens in cache.archives[0].pictures) <= 100 * 128
    assert cache.nbytes == model(inputs.input_ids[:, :1]).cache.nbytes
    cache.save(tmp_path / "state")
    loaded = NornCache.load(tmp_path / "state")
    assert loaded.archives == cache.archives
    [sources] = model.generate(inputs.input_ids, cache=loaded, **NEW).sources
    assert [source["text"] for source in sources] == ["picture 2, which the archive no longer holds", "picture 5"]


def test_chat_reads_a_folder_of_pictures_and_cites_one_by_its_name(folders, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for number in range(1, 13):
        picture(number).save(scans / f"scan{number}.png")
    (notes := tmp_path / "notes.txt").write_text(
        "The vault opens with a copper key.\n" + "Nothing happens here.\n" * 40
    )
    common = "chat", folders[1], "--max-tokens", 2, "--state", tmp_path / "state"
    norn(*common, "--image", scans, "--file", notes)
    shutil.rmtree(scans)
    assert "scan10.png: picture 10" in norn(*common, "--prompt", "What is in picture 10?").stderr
    assert "scan2.png: picture 2" in norn(*common, "--prompt", "What is in scan2.png?").stderr
    assert "notes.txt:1: The vault opens" in norn(*common, "--prompt", "What opens the vault?").stderr


def test_the_evaluation_asks_everything_and_resumes(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("norn.scripts.lab.eval.vision.remembering.OTHER_PASSAGES", 1)
    monkeypatch.setattr("norn.scripts.lab.eval.vision.remembering.ANSWER_TOKENS", 2)
    (photos := tmp_path / "photos" / "cat").mkdir(parents=True)
    picture(1).save(photos / "1.png")
    (text := tmp_path / "text.txt").write_text(FILLER["content"])
    (squad := tmp_path / "squad.jsonl").write_text(
        '{"context": "Ann ran.", "question": "Who ran?", "answers": ["Ann"]}'
    )
    material = "--photos", photos.parent, "--text", text, "--questions", squad, "--pictures", 8, "--far", 2
    command = "eval", "pictures", folders[1], *material, "--distances", 600, "--json", tmp_path / "out.json"
    first = norn(*command)
    assert all(f"{measure}, norn" in first.stdout for measure in ("at once", "among 8", "of two", "after 600"))
    again = norn(*command)
    assert (again.stdout, "norn:" in again.stderr) == (first.stdout, False)
