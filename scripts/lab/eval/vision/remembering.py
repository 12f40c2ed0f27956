"""`norn eval pictures`: what a converted vision model remembers of pictures, beside its donor.

Norn answers through the engine, as in a chat, and the donor through its own `generate`. Both are greedy.
"""

import hashlib
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForImageTextToText, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPooling

from .....cache_norn import write_tensors
from .....identity_norn import weights_digest
from ....common.data import read_records
from ....common.files import read_text
from ....common.loading import load_for_replies, load_processor
from ....common.prompts import Message, encode_text, text_part
from ....engine.events import Done, Settings
from ....engine.pictures import encode_prompt, image_part
from ....engine.scheduler import Engine
from ...results import Results, note, open_results
from ...tables import Row
from ...timing import now
from ..qa import squad_passages
from ..scoring import ANSWER_TOKENS, mentions
from .drawn import Item, draw_items

NOTED = {"role": "assistant", "content": "Noted."}
OTHER_QUESTIONS, OTHER_PASSAGES = 24, 24
DONOR_CHUNK = 2048  # tokens, or its attention would not fit in memory

Said = str | Item
Turn = tuple[Said, ...]  # what the user says and shows; each but the last is answered with NOTED


class Material(NamedTuple):
    photos: Path
    text: Path
    questions: str
    pictures: int
    far: int
    distances: Sequence[int]
    seed: int


class Trial(NamedTuple):
    measure: str
    reader: str
    turns: list[Turn]
    is_right: Callable[[str], bool]
    kind: str


def share_features(tower: Any, results: Results) -> None:
    """The tower takes nearly all of the time and is the same in both models, so it sees each tile once."""
    compute, name = tower.forward, weights_digest(tower.state_dict().items()) + str(tower.dtype)

    def features(tile: Tensor) -> Tensor:
        path = results.scratch_file(hashlib.sha256(name.encode() + tile.float().cpu().numpy().tobytes()).hexdigest())
        if not path.exists():
            write_tensors(path, {"features": compute(tile).last_hidden_state.cpu()}, {})
        return load_file(path)["features"].to(tile.device)

    tower.forward = lambda pixel_values, **_: BaseModelOutputWithPooling(
        torch.cat([*map(features, pixel_values.split(1))])
    )


class Readers:
    def __init__(self, name: str, device: str, dtype: str, results: Results) -> None:
        self.processor, norn = load_processor(name, required=True), load_for_replies(name, device, dtype, False)
        if not (norn.config.pixel_shuffle and norn.config.donor):
            raise ValueError(f"{name} does not name a donor that has vision; `norn eval vision` is for a projector")
        self.engine = Engine(norn, self.processor.tokenizer)
        self.donor = AutoModelForImageTextToText.from_pretrained(
            norn.config.donor, dtype=norn.dtype, device_map=norn.device
        )
        for tower in (norn.model.vision.tower, self.donor.model.vision_model):
            share_features(tower, results)

    def _messages(self, turns: list[Turn], part: Callable[[Any], dict[str, Any]]) -> list[Message]:
        contents = (
            [text_part(said) if isinstance(said, str) else part(said.picture) for said in turn] for turn in turns
        )
        return [message for content in contents for message in ({"role": "user", "content": content}, NOTED)][:-1]

    def norn(self, turns: list[Turn]) -> Row:
        messages = self._messages(turns, partial(image_part, processor=self.processor))
        prompt = encode_prompt(self.processor.tokenizer, self.processor, messages)
        *_, done = self.engine.generate(prompt, Settings(ANSWER_TOKENS, temperature=0))
        assert isinstance(done, Done)
        state = self.engine.snapshots.longest_prefix(self.engine.with_skimming(prompt, Settings()).key())
        return {
            "reply": done.content,
            "pictures_reread": [source["picture"] for source in done.sources if "picture" in source],
            "tokens": len(prompt.ids),
            "tokens_resumed": done.cached_tokens,
            "state_bytes": state and state.cache.nbytes,
        }

    @torch.inference_mode()
    def its_donor(self, turns: list[Turn]) -> Row:
        messages = self._messages(turns, lambda picture: {"type": "image", "image": picture})
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = self.processor.apply_chat_template(messages, **options).to(self.donor.device)
        ids, cache, inner = inputs.input_ids, DynamicCache(), self.donor.model
        features = inner.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask, return_dict=True)
        embeds = inner.inputs_merger(ids, inner.get_input_embeddings()(ids), torch.cat(features.pooler_output))
        for chunk in embeds[:, :-1].split(DONOR_CHUNK, 1):
            inner.text_model(inputs_embeds=chunk, cache=cache)
        written = self.donor.generate(
            ids, attention_mask=inputs.attention_mask, cache=cache, max_new_tokens=ANSWER_TOKENS, do_sample=False
        )
        held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        reply = self.processor.decode(written[0, ids.shape[1] :], skip_special_tokens=True)
        return {"reply": reply.strip(), "tokens": ids.shape[1], "state_bytes": held}


def trials(material: Material, tokenizer: Any) -> Iterator[Trial]:
    items, ids = (
        draw_items(material.pictures, material.photos, material.seed),
        encode_text(tokenizer, read_text(material.text)),
    )
    if len(ids) < max(material.distances):
        raise ValueError(f"{material.text} has {len(ids)} tokens, fewer than {max(material.distances)}")

    def about(item: Item, measure: str, reader: str, *turns: Turn, pointer: str | None = None) -> Trial:
        question = item.question.format(pointer or f"the {item.kind}")
        return Trial(measure, reader, [*turns[:-1], (*turns[-1], question)], item.is_answered_by, item.kind)

    for reader in ("donor", "norn"):
        yield from (about(item, "at once", reader, (item,)) for item in items)
    shown: list[Turn] = [(item, "Keep this for later.") for item in items]
    for number, item in enumerate(items, 1):
        yield about(item, f"among {len(items)}", "norn", *shown, (), pointer=f"picture {number}")
    for item, other in zip(items[: material.far // 2], items[4:], strict=False):  # of one kind, and so easy to mix up
        for reader in ("donor", "norn"):
            for asked, ordinal in ((item, "first"), (other, "second")):
                yield about(asked, "of two", reader, (item, other), pointer=f"the {ordinal} picture")
    for distance in material.distances:
        text = tokenizer.decode(ids[:distance])
        for item, turn in zip(items[: material.far], shown, strict=False):
            yield about(item, f"after {distance}", "norn", turn, (text,), ())
            if distance == material.distances[0]:
                yield about(item, f"after {distance}", "donor", turn, (text,), ())
    yield from _about_something_else(material, shown[:2])
    yield about(items[0], f"among {len(items)}", "donor", *shown, (), pointer="picture 1")  # once: it takes minutes


def _about_something_else(material: Material, shown: list[Turn]) -> Iterator[Trial]:
    rng = random.Random(material.seed)
    passages = rng.sample(squad_passages(list(read_records(material.questions))), OTHER_PASSAGES)
    document, asked = "\n\n".join(passage.text for passage in passages), [rng.choice(each.asked) for each in passages]
    for measure, before in (("text, without pictures", []), ("text, after pictures", shown)):
        for question in asked[:OTHER_QUESTIONS]:
            is_right = partial(lambda answers, reply: any(mentions(reply, each) for each in answers), question.answers)
            yield Trial(measure, "norn", [*before, (document,), (question.question,)], is_right, "text")


def run(model: str, material: Material, device: str, dtype: str, json: Path | None) -> None:
    with open_results(json, resumed=True, plotted=False) as results:
        setting = {
            "model": Path(model).name,
            "material": {name: str(value) for name, value in material._asdict().items()},
        }
        earlier = results.read("norn eval pictures", "rows", *setting) or {**setting, "rows": []}
        if not setting.items() <= earlier.items():
            raise FileExistsError(
                f"{results.path} holds the answers of another model or material; choose another --json"
            )
        readers, rows = Readers(model, device, dtype, results), earlier["rows"]
        for trial in list(trials(material, readers.processor.tokenizer))[len(rows) :]:
            start = now(readers.donor.device)
            row = (readers.norn if trial.reader == "norn" else readers.its_donor)(trial.turns)
            labels = {
                "measure": trial.measure,
                "reader": trial.reader,
                "kind": trial.kind,
                "question": trial.turns[-1][-1],
            }
            rows.append(
                labels | row | {"correct": trial.is_right(row["reply"]), "seconds": now(readers.donor.device) - start}
            )
            results.write({**setting, "rows": rows})
            note(f"{trial.measure}, {trial.reader}: {row['reply']!r}")
        asked = Counter((row["measure"], row["reader"]) for row in rows)
        right = Counter((row["measure"], row["reader"]) for row in rows if row["correct"])
        for (measure, reader), count in asked.items():
            print(f"{measure}, {reader}: {right[measure, reader]} of {count}")
