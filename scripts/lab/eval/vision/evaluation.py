"""`norn eval vision`: asks Norn, its ablations and a peer about the same pictures."""

import copy
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedModel, ProcessorMixin

from .....cache_norn import NornCache
from .....modeling_norn import NornForCausalLM
from .....processing_norn import NornProcessor
from .....vision_encoder import Projector
from ....common.jobs import digest
from ....common.loading import load_norn, load_projector_processor
from ....common.prompts import IMAGE, encode_chat, encode_text, shared_length, text_part
from ....vision.alignment import Alignment, StandardisedProjector
from ....vision.answering import expand_placeholders
from ....vision.examples import read_class_folders
from ....vision.features import Features
from ...provenance import files_digest
from ...results import note
from ...tables import Row
from ..answers import generate
from ..choices import ModelSource
from ..documents import Corpus, spread
from ..results import ArmResults, open_arm_results
from ..scoring import ANSWER_TOKENS
from .exam import Exam, PictureCase, PictureQuestion, plot, summarise, unrelated_question

ABLATIONS: dict[str, dict[str, Any]] = {
    "stage one": {},
    "no spelling": {"spell": False},
    "no spelling, no space prefix": {"spell": False, "prefix": ""},
    "no spelling, no norm term": {"spell": False, "norm_weight": 0.0},
}
ABLATION_STEPS = 100
SAVE_EVERY = 16  # cases


class VisionControls(NamedTuple):
    far: int
    distance: int
    text: list[str]
    text_model: str | None
    peer: str | None
    ablate: Path | None
    sample: int


def run(source: ModelSource, exam: Exam, controls: VisionControls, path: Path | None) -> None:
    how = source.device, source.dtype, source.four_bit
    processor = load_projector_processor(source.model)
    model = load_norn(source.model, *how).requires_grad_(False)
    cases = exam.photos + exam.scenes
    features = Features(model.model.vision, processor, [case.example for case in cases])
    settings = {
        "pictures": digest([file.stem for file in features.files[: len(exam.photos)]] + exam.concepts),
        "text": controls.text,
        "seed": exam.seed,
        "dtype": str(model.dtype).removeprefix("torch."),
        "4bit": source.four_bit,
    }
    identities: dict[str, Row] = {"norn": {"weights_id": model.config.weights_id}}
    if controls.ablate:
        identities |= {arm: {"donor": model.config.donor, "data": str(controls.ablate)} for arm in ABLATIONS}
    if controls.peer:
        identities["peer"] = {"name": controls.peer, "files": files_digest(controls.peer)}
    with open_arm_results(path, settings, identities, summarise, plot) as results:
        corpus = Corpus(processor.tokenizer, controls.text)
        if controls.text_model and results.lacking(["norn"], "text"):
            ids = list(islice(corpus.tokens_from(0), model.config.sliding_window + 128))
            results.add("norn", {"text": [_compare_logits(model, load_norn(controls.text_model, *how), ids)]})
        evaluator = PictureEvaluator(model, processor, cases, features, results)
        evaluator.answer("norn", model.model.vision.projector, asked=len(cases))
        for index in range(min(controls.far, len(exam.photos))):
            evaluator.answer_far(index, list(islice(corpus.tokens_from(spread(index, exam.seed)), controls.distance)))
        if controls.ablate:
            evaluator.ablate(controls.ablate, len(exam.photos), controls.sample, exam.seed)
        if controls.peer:
            _ask_peer(controls.peer, model, exam.photos[: controls.sample] + exam.scenes[: controls.sample], results)


class PictureEvaluator:
    """Norn's part. A picture is read once, and each question continues from a copy of that state."""

    def __init__(
        self,
        model: NornForCausalLM,
        processor: NornProcessor,
        cases: list[PictureCase],
        features: Features,
        results: ArmResults,
    ) -> None:
        self.model, self.processor, self.cases, self.features, self.results = model, processor, cases, features, results
        self.tokenizer = processor.tokenizer
        one, other = (self._encode(IMAGE, text_part(letter)) for letter in "AB")
        self.head = one[: shared_length(one, other)]

    def answer(self, arm: str, projector: Any, asked: int, count: int | None = None, **ablated: Any) -> None:
        """Measures the tokens of the first `count` cases, and asks the questions of the first `asked`."""
        examples = [case.example for case in self.cases]
        alignment = Alignment(self.model, self.tokenizer, examples, self.features, **ablated)
        note(f"Asking {arm}")
        unsaved: dict[str, list[Row]] = {}
        for index, case in enumerate(self.cases[:count]):
            if not self.results.lacking([arm], case.name):
                continue
            tokens = self._tokens(projector, index)
            row: Row = {"norm": round(float(tokens.float().norm(dim=-1).mean() / alignment.text_norm), 4)}
            if case.example.concept:
                row["correct"] = alignment.names_its_class(index, tokens.float())
            rows = [row, *(self._ask(self._read(self.head, tokens), case.questions) if index < asked else [])]
            unsaved[case.name] = [{"case": case.name, **row} for row in rows]
            if index < asked and len(unsaved) == SAVE_EVERY:
                self.results.add(arm, unsaved)
                unsaved = {}
        self.results.add(arm, unsaved)

    def answer_far(self, index: int, filler: list[int]) -> None:
        """The harder ways of asking: after a long text, with the picture last, and about something else."""
        case, unrelated = self.cases[index], unrelated_question(index)
        if not self.results.lacking(["norn"], key := f"{len(filler)} after {case.name}"):
            return
        note(f"Reading {len(filler):,} tokens after {case.name}")
        tokens, first = self._tokens(self.model.model.vision.projector, index), case.questions[0]
        far = [
            question._replace(measure=f"{question.measure}, {len(filler)} tokens on")
            for question in (*case.questions, unrelated)
        ]
        after = self._ask(self._read(self.head + filler + encode_text(self.tokenizer, "\n\n"), tokens), far)
        rows = self._ask(self._read(self.head, tokens), [unrelated])
        *ids, last = self._encode(text_part(first.text), IMAGE)
        rows += self._mark([first._replace(measure="named, picture last")], self._read(ids, tokens), [[last]])
        readings = {key: after, f"asides {case.name}": rows}
        self.results.add("norn", {key: [{"case": case.name, **row} for row in rows] for key, rows in readings.items()})

    def ablate(self, folder: Path, photos: int, asked: int, seed: int) -> None:
        examples = read_class_folders(folder)
        features = Features(self.model.model.vision, self.processor, examples)
        for arm in self.results.lacking(list(ABLATIONS), self.cases[photos - 1].name):
            torch.manual_seed(seed)
            projector = StandardisedProjector(Projector(self.model.config), features)
            alignment = Alignment(self.model, self.tokenizer, examples, features, **ABLATIONS[arm])
            alignment.train(projector, ABLATION_STEPS, seed)
            self.answer(arm, projector, asked, photos, **ABLATIONS[arm])

    @torch.no_grad()
    def _tokens(self, projector: Any, index: int) -> Tensor:
        dtype = torch.float32 if isinstance(projector, StandardisedProjector) else self.model.dtype
        return projector(self.features[[index]].to(dtype))

    @torch.no_grad()
    def _read(self, ids: list[int], tokens: Tensor) -> NornCache:
        input_ids = torch.tensor([ids], device=self.model.device)
        pictured, embeds = input_ids == self.processor.image_token_id, self.model.get_input_embeddings()(input_ids)
        embeds[pictured] = tokens[0].to(embeds)
        return self.model(inputs_embeds=embeds, pictured=pictured, use_cache=True, logits_to_keep=1).cache

    def _ask(self, cache: NornCache, questions: list[PictureQuestion]) -> list[Row]:
        prompts = [self._encode(IMAGE, text_part(question.text))[len(self.head) :] for question in questions]
        return self._mark(questions, cache, prompts)

    def _mark(self, questions: list[PictureQuestion], cache: NornCache, prompts: list[list[int]]) -> list[Row]:
        replies = (self.tokenizer.decode(ids, skip_special_tokens=True) for ids in generate(self.model, cache, prompts))
        return [question.mark(reply) for question, reply in zip(questions, replies, strict=True)]

    def _encode(self, *parts: dict[str, str]) -> list[int]:
        ids = encode_chat(self.tokenizer, [{"role": "user", "content": list(parts)}], enable_thinking=False)
        return expand_placeholders(ids, self.processor)[0]


@torch.no_grad()
def _compare_logits(model: NornForCausalLM, text_model: NornForCausalLM, ids: list[int]) -> Row:
    ours, theirs = (each(torch.tensor([ids], device=each.device)).logits for each in (model, text_model))
    return {"tokens": len(ids), "logits equal": torch.equal(ours, theirs)}


def _ask_peer(name: str, like: PreTrainedModel, cases: list[PictureCase], results: ArmResults) -> None:
    if not (cases := [case for case in cases if results.lacking(["peer"], case.name)]):
        return
    note(f"Asking {name}")
    peer = AutoModelForImageTextToText.from_pretrained(name, dtype=like.dtype, device_map=like.device)
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    for case in cases:
        replies = _peer_replies(peer, processor, case.example.picture(), [question.text for question in case.questions])
        rows = [question.mark(reply) for question, reply in zip(case.questions, replies, strict=True)]
        results.add("peer", {case.name: [{"case": case.name, **row} for row in rows]})


@torch.no_grad()
def _peer_replies(
    peer: PreTrainedModel, processor: ProcessorMixin, picture: Any, questions: Sequence[str]
) -> Iterator[str]:
    def encode(question: str) -> Any:
        messages = [{"role": "user", "content": [{**IMAGE, "image": picture}, text_part(question)]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template(messages, **options).to(peer.device, peer.dtype)

    inputs = encode("A")
    head = inputs.input_ids[:, : shared_length(inputs.input_ids[0].tolist(), encode("B").input_ids[0].tolist())]
    cache = peer(head, pixel_values=inputs.pixel_values, use_cache=True, logits_to_keep=1).cache
    for question in questions:
        ids = encode(question).input_ids
        written = peer.generate(ids, cache=copy.deepcopy(cache), max_new_tokens=ANSWER_TOKENS, do_sample=False)
        yield processor.decode(written[0, ids.shape[1] :], skip_special_tokens=True).strip()
