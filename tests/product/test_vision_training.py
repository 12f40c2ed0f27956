"""Converting with a tower, training the projector, measuring it and exporting it."""

import json

import gguf
import isolation
import numpy as np
import pytest
import tiny
import tiny_vision
import torch
from PIL import Image
from safetensors.torch import load_file
from tiny_vision import TOKEN, TOKENS, TOWER, encode, picture, user
from transformers import SiglipConfig, SiglipModel
from typer.testing import CliRunner

from norn.scripts.cli import app
from norn.scripts.common.loading import load_norn, load_processor
from norn.scripts.lab.eval.vision.exam import ASKED, first_named
from norn.scripts.vision.boxes import Box, draw_boxes, parse_boxes
from norn.scripts.vision.examples import WORDINGS, from_scene, read_examples
from norn.scripts.vision.scenes import draw_scenes
from norn.scripts.vision.tree import Branch, answer_logits, as_filler, grow

CLASSES = {"ant": (200, 30, 30), "bee": (30, 200, 30), "cow": (30, 30, 200)}
AS_A_USER = """
import sys
from transformers import AutoModelForCausalLM, AutoProcessor, pipeline

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
model.save_pretrained("copy")
AutoProcessor.from_pretrained(sys.argv[1], trust_remote_code=True).save_pretrained("copy")
processor = AutoProcessor.from_pretrained("copy", trust_remote_code=True)
chat = [{"role": "user", "content": [{"type": "image", "path": sys.argv[2]}, {"type": "text", "text": "What?"}]}]
options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
inputs = processor.apply_chat_template(chat, **options)
settings = {"max_new_tokens": 5, "do_sample": False}
written = model.generate(**inputs, **settings)[0].tolist()
describe = pipeline("image-text-to-text", "copy", trust_remote_code=True)
assert describe(text=chat, return_tensors=True, generate_kwargs=settings)[0]["generated_token_ids"].tolist() == written
"""


def norn(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def save_tower(folder, seed):
    torch.manual_seed(seed)
    text = {**TOWER, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
    SiglipModel(SiglipConfig(text_config=text, vision_config=TOWER)).save_pretrained(folder)
    tiny_vision.image_processor().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_donor_folder):
    """A tower, class folders, a converted model and a trained one."""
    home = tmp_path_factory.mktemp("vision")
    for seed, (split, name, number) in enumerate((s, c, n) for s in ("train", "test") for c in CLASSES for n in (0, 1)):
        (home / split / name).mkdir(parents=True, exist_ok=True)
        tinted = Image.blend(picture(seed), Image.new("RGB", (40, 30), CLASSES[name]), 0.9)
        tinted.save(home / split / name / f"{number}.png")
    (home / "book.txt").write_text("The river rose, and the mill stood still. " * 40)
    sizes = ["--window", 16, "--slots", 8]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("norn.scripts.vision.features.cached_assets_path", lambda *_: home)
        fitting = [*sizes, "--calibration-tokens", 400, "--text", home / "book.txt"]
        norn("convert", tiny_donor_folder, home / "text", *fitting, "--save-weights", home / "added")
        tower = ["--vision", save_tower(home / "tower", 0), "--projector-size", 64]
        norn("convert", tiny_donor_folder, home / "blank", "--weights", home / "added", *tower)
        data = ["--data", home / "train", "--scenes", 3, "--text", home / "book.txt"]
        steps = ["--align-steps", 200, "--steps", 3, "--dtype", "float32"]
        norn(
            "train", "projector", home / "blank", home / "trained", *data, *steps, "--save-weights", home / "projector"
        )
        yield home


def test_training_changes_the_projector_alone_and_the_card_says_what_it_knows(home):
    blank, trained = (load_file(home / name / "model.safetensors") for name in ("blank", "trained"))
    assert blank.keys() == trained.keys()
    assert {name for name in blank if not torch.equal(blank[name], trained[name])} == {
        name for name in blank if ".projector." in name
    }
    assert "untrained" in (home / "blank" / "README.md").read_text()
    card = (home / "trained" / "README.md").read_text()
    assert "ant, bee, cow" in card and "untrained" not in card and "## Licence" in card


def test_a_projector_file_rebuilds_the_model_and_fits_only_its_own_tower(home, tiny_donor_folder, tmp_path):
    convert = ["convert", tiny_donor_folder, tmp_path / "again", "--weights", home / "added", "--overwrite"]
    norn(*convert, "--vision", home / "tower", "--projector", home / "projector")
    again, trained = (json.loads((folder / "config.json").read_text()) for folder in (convert[2], home / "trained"))
    assert again["weights_id"] == trained["weights_id"]
    assert (tmp_path / "again" / "README.md").read_text() == (home / "trained" / "README.md").read_text()
    for arguments, message in (
        (["--vision", save_tower(tmp_path / "other", 1), "--projector", home / "projector"], "another tower"),
        (["--vision", home / "tower", "--projector", home / "added"], "is not a projector"),
        (["--vision", tiny_donor_folder], "not a SigLIP model"),
        (["--projector", home / "projector"], "need --vision"),
    ):
        with pytest.raises(ValueError, match=message):
            norn(*convert, *arguments)


@torch.no_grad()
def test_a_held_out_pictures_tokens_spell_its_class(home):
    model, processor = load_norn(str(home / "trained"), "cpu", "float32"), load_processor(str(home / "trained"))
    words = torch.nn.functional.normalize(model.get_input_embeddings().weight, dim=-1)
    for name in CLASSES:
        pixels = processor(images=[home / "test" / name / "0.png"], text=processor.image_token, return_tensors="pt")
        tokens = model.model.vision(pixels.pixel_values)[0]
        assert name in processor.decode((tokens @ words.T).argmax(-1))


def test_the_evaluation_asks_everything_and_ablates(home, tmp_path, monkeypatch):
    monkeypatch.setattr("norn.scripts.lab.eval.vision.evaluation.ABLATION_STEPS", 2)
    options = ["--scenes", 1, "--far", 1, "--distance", 40, "--text", home / "book.txt", "--text-model", home / "text"]
    options += ["--ablate", home / "train", "--sample", 1]
    norn("eval", "vision", home / "trained", "--data", home / "test", *options, "--json", tmp_path / "result.json")
    tables = json.loads((tmp_path / "result.json").read_text())["summary"]
    assert tables["Text alone"] == [{"tokens": 144, "logits equal": True}]
    norms = {row["arm"]: row["norm / text's"] for row in tables["Visual tokens"]}
    assert len(norms) == 5 and 0.7 < norms["norn"] < 2 < norms["stage one"]
    counts = {row["measure"]: row["n"] for row in tables["Answers"] if row["arm"] == "norn"}
    assert (counts["named"], counts["named, 40 tokens on"], counts["box"]) == (6, 1, 1)


def test_the_usual_interface_works_where_norn_is_not_installed(home, tmp_path):
    python = isolation.fresh_environment(tmp_path / "environment", "pillow") / "python"
    isolation.run([python, "-c", AS_A_USER, home / "trained", home / "test" / "ant" / "0.png"], tmp_path)


def test_the_export_holds_the_projector_with_each_tokens_bias(home, tmp_path):
    norn("export", "mmproj", home / "trained", tmp_path / "mmproj.gguf")
    stored = {each.name: torch.tensor(each.data).float() for each in gguf.GGUFReader(tmp_path / "mmproj.gguf").tensors}
    rows, projector = torch.randn(TOKENS, 64), load_norn(str(home / "trained"), "cpu", "float32").model.vision.projector
    hidden = torch.nn.functional.gelu(rows @ stored["mm.model.mlp.1.weight"].T + stored["mm.model.mlp.1.bias"])
    exported = hidden @ stored["mm.model.mlp.3.weight"].T + stored["mm.model.mlp.3.bias"]
    assert tiny.relative_error(exported, projector(rows)) < 1e-2


@torch.no_grad()
def test_a_tree_gives_each_conversation_the_models_own_logits():
    model = tiny_vision.model(sliding_window=256, memory_fade_in=True)
    chats = [encode([user(1, question)]) for question in ("What is it?", "What else?", "x" * 70)]
    rows = iter(range(-1, -1 - TOKENS, -1))
    head = [next(rows) if token == TOKEN else token for token in chats[0].input_ids[0, :15].tolist()]
    tree = grow([Branch(head + chat.input_ids[0, 15:].tolist(), chat.input_ids.shape[1] - 3) for chat in chats])
    found = answer_logits(model, tree, model.model.vision(chats[0].pixel_values)[0], None)
    assert len(tree.ids) < sum(chat.input_ids.shape[1] for chat in chats) - 2 * len(head)
    assert tiny.relative_error(found, torch.cat([model(**chat).logits[0, -4:-1] for chat in chats])) < 1e-4


@torch.no_grad()
@pytest.mark.parametrize("span", [16, 200])
def test_a_far_token_reads_as_if_the_filler_stood_before_it(span):
    model = tiny.model(sliding_window=8, num_sinks=5, num_slots=60, slot_span=span, memory_fade_in=True)
    head, text = (tiny.ids(length, seed=length)[0].tolist() for length in (5, 40))
    filler = as_filler(model, model(torch.tensor([head + text]), use_cache=True).cache, far_start=5)
    tree = grow([Branch([*head, 7, 9], 6, far_start=5), Branch([*head, 7, 9], 6)])
    found = answer_logits(model, tree, torch.zeros(0, 64), filler)
    far, near = (model(torch.tensor([[*ids, 7]])).logits[0, -1] for ids in (head + text, head))
    assert tiny.relative_error(found[0], far) < 1e-4 and tiny.relative_error(found[1], near) < 1e-4


def test_image_text_records_are_read(tmp_path):
    picture(1).save(tmp_path / "one.png")
    records = [{"file_name": "one.png", "text": "A dog."}, {"image": "one.png", "question": "Who?", "answer": "Rex."}]
    (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    captioned, asked = read_examples(str(tmp_path))
    assert (captioned.caption, asked.topics, asked.picture().size) == ("A dog.", [(["Who?"], "Rex.")], (40, 30))
    (tmp_path / "metadata.jsonl").write_text('{"text": "A dog."}')
    with pytest.raises(ValueError, match="line 1 has no picture"):
        read_examples(str(tmp_path))


def test_no_evaluation_wording_is_trained_on():
    scenes = map(from_scene, draw_scenes(200, "any"))
    trained = {question for scene in scenes for topic in scene.topics for question in topic.questions}
    trained |= set(WORDINGS["unrelated"]["questions"])
    asked = {question for measure, questions in ASKED.items() if measure != "synonyms" for question in questions}
    assert len(asked) > 10 and not asked & trained


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        ("A Dog on a car.", "dog"),
        ("Two cars", "car"),
        ("a car mirror", "car mirror"),
        ("A puppy", "dog"),
        ("scar", None),
    ],
)
def test_a_reply_chooses_the_first_option_it_names(reply, choice):
    assert first_named(reply, ["car", "car mirror", "dog"]) == choice


def test_boxes_are_parsed_measured_and_drawn():
    assert parse_boxes("At [100,200, 300, 400 ], not [5, 5, 1, 9], [0, 0, 10, 1001] or [1, 2, 3].") == [
        (100, 200, 300, 400)
    ]
    assert Box(0, 0, 100, 100).iou(Box(0, 50, 100, 150)) == pytest.approx(1 / 3)
    assert Box(0, 0, 100, 100).iou(Box(200, 200, 300, 300)) == 0
    black = Image.new("RGB", (200, 100))
    assert draw_boxes(black, [Box(100, 250, 500, 750)]).getbbox() == (50, 10, 151, 51)
    assert black.getbbox() is None


def test_a_scenes_box_and_side_are_those_of_its_pixels():
    for scene in draw_scenes(40, "any"):
        rows, columns = np.nonzero((np.asarray(drawn := scene.draw()) != scene.ground).any(-1))
        edges = (rows.min(), columns.min(), rows.max(), columns.max())
        assert scene.box.iou(Box(*(edge * 1000 / drawn.width for edge in edges))) > 0.94
        assert ("left" if columns.mean() < drawn.width / 2 else "right") == scene.side
