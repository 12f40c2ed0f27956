"""`norn eval stream`: one very long document, examined at regular stops."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.nn.functional as F

from ....cache_norn import NornCache
from ....modeling_norn import NornForCausalLM
from ...common.jobs import digest
from ..provenance import code_digest
from ..results import note
from ..tables import Row, Tables, accuracy, bootstrap, by_arm, grouped
from .answers import ask, read
from .arms import Arms
from .choices import SWAPS
from .documents import ChatFrame, Corpus, DocumentQuestion, spread
from .facts import TYPES, Facts
from .plots import plot_stream
from .results import ArmResults, open_model_results

FACT_DEPTHS = (0.0, 0.01)  # in each stretch
WARM_UP, PROBE_BLOCKS, PROBE_BLOCK = 256, 12, 64
PROBE = WARM_UP + PROBE_BLOCKS * PROBE_BLOCK


class Stream:
    """Stretches of `every` tokens, each opening with two facts. A shorter stream is the start of a longer one."""

    def __init__(self, corpus: Corpus, stretches: int, every: int, seed: int) -> None:
        if len(corpus.ids) < 2 * PROBE:
            raise ValueError(f"{corpus.name} has {len(corpus.ids)} tokens, and a stream needs {2 * PROBE}")
        corpus.ids, self.probe = corpus.ids[:-PROBE], corpus.ids[-PROBE:]
        self.corpus, self.stretches, self.every, self.seed = corpus, stretches, every, seed
        self.frame = ChatFrame(corpus.tokenizer)
        self.passages: list[list[tuple[float, str]]] = []
        self.questions: list[list[DocumentQuestion]] = []  # at the end of each stretch
        facts, drawn = Facts(random.Random(seed)), []
        for index in range(stretches):
            types = (TYPES[(index * len(FACT_DEPTHS) + place) % len(TYPES)] for place in range(len(FACT_DEPTHS)))
            try:
                drawn.append([facts.draw("one", type, depth) for type, depth in zip(types, FACT_DEPTHS, strict=True)])
            except ValueError:
                raise ValueError(f"a stream has distinct facts for {index} stops; raise --every") from None
            self.passages.append([(fact.depth, fact.statement) for fact in drawn[-1]])
            ages = (1 << power for power in range(len(drawn).bit_length()))
            self.questions.append(
                [facts.question(fact, self.frame, age=age * every) for age in ages for fact in drawn[-age]]
            )

    def stretch(self, index: int) -> list[int]:
        place = (spread(0, self.seed) + index * self.every / len(self.corpus.ids)) % 1
        return self.corpus.plant([] if index else self.frame.head, self.passages[index], self.every, place)[0]

    def stand_in(self, tokens: int) -> list[int]:
        """Another document, with no facts, for the swapped arms."""
        return self.corpus.plant(self.frame.head, [], min(tokens, self.every), spread(1, self.seed))[0]


def probe(model: NornForCausalLM, cache: NornCache, ids: list[int]) -> list[float]:
    """The mean loss on each block of a passage that the stream does not hold, read by a copy of the cache."""
    tokens, scored = torch.tensor([ids], device=model.device), PROBE - WARM_UP
    logits = model(tokens[:, :-1], cache=cache.clone(), logits_to_keep=scored).logits[0]
    losses = F.cross_entropy(logits.float(), tokens[0, WARM_UP:], reduction="none")
    return [round(loss, 6) for loss in losses.view(PROBE_BLOCKS, -1).mean(1).tolist()]


def health(cache: NornCache, device: torch.device) -> Row:
    return {
        "finite": all(bool(tensor.isfinite().all()) for tensor in cache.tensors().values()),
        "cache_bytes": cache.nbytes,
        "resident_bytes": psutil.Process().memory_info().rss,
        "gpu_bytes": torch.cuda.memory_allocated(device) if device.type == "cuda" else None,
    }


def follow(arms: Arms, name: str, served: list[str], stream: Stream, results: ArmResults, batch_size: int) -> None:
    keys = [f"token {(index + 1) * stream.every}" for index in range(stream.stretches)]
    unmeasured = [index for index, key in enumerate(keys) if results.lacking(served, key)]
    if not unmeasured:
        return
    model, cache, other = arms.model(name), NornCache(), NornCache()
    checkpoint = results.file.scratch_file(f"{name}.safetensors")
    job = digest([code_digest(), results.settings, arms.identities[name]])
    if checkpoint.exists():
        saved = NornCache.load(checkpoint)
        if saved.extra["run"] == job and saved.get_seq_length() <= unmeasured[0] * stream.every:
            cache = saved
        del saved
    if set(served) & set(SWAPS):
        read(model, stream.stand_in(arms.stand_in_tokens), other)

    for index in range(cache.get_seq_length() // stream.every, unmeasured[-1] + 1):
        read(model, stream.stretch(index), cache)
        stop = {"position": cache.get_seq_length(), **health(cache, model.device)}
        for arm, state in arms.states(results.lacking(served, keys[index]), cache, other):
            replies = ask(model, arms.tokenizer, state, stream.questions[index], batch_size)
            results.add(arm, {keys[index]: [{**stop, "probe": probe(model, state, stream.probe), "replies": replies}]})
        cache.save(checkpoint, {"run": job})
        note(f"{name}: {keys[index]}")


def summarise(rows: list[Row]) -> Tables:
    def blocks(stop: Row) -> list[Row]:
        return [{"case": index, "nll": loss} for index, loss in enumerate(stop["probe"])]

    stops = sorted(rows, key=lambda stop: stop["position"])
    first = {arm: blocks(own[0]) for arm, own in by_arm(stops).items()}
    replies = [{**reply, "arm": stop["arm"]} for stop in rows for reply in stop["replies"]]
    return {
        "by position": [
            {
                **{field: value for field, value in stop.items() if field not in ("probe", "replies")},
                "perplexity": bootstrap(np.exp, "nll", blocks(stop)),
                "over_first": bootstrap(lambda now, then: np.exp(now - then), "nll", blocks(stop), first[stop["arm"]]),
            }
            for stop in stops
        ],
        "by age": [
            {**labels, "arm": arm, **accuracy(own)}
            for labels, group in grouped(replies, "age")
            for arm, own in by_arm(group).items()
        ],
    }


@dataclass(kw_only=True)
class LongStreamOptions:
    sources: list[str]
    tokens: int
    every: int
    seed: int
    batch_size: int


@torch.no_grad()
def run(arms: Arms, options: LongStreamOptions, path: Path | None) -> None:
    corpus = Corpus(arms.tokenizer, options.sources)
    settings = {"measure": "stream", "every": options.every, "seed": options.seed, "text": digest(corpus.ids)}
    stream = Stream(corpus, -(-options.tokens // options.every), options.every, options.seed)
    with open_model_results(path, settings, arms, summarise, plot_stream) as results:
        for name, served in arms.by_model().items():
            follow(arms, name, served, stream, results, options.batch_size)
