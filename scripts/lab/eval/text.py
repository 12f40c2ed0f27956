"""`norn eval text`: KL divergence from the donor, and perplexity, by position.

Shapes: two documents are read side by side, and each lends its state to the other. P scored pieces of PIECE tokens.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from operator import truediv
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from ....cache_norn import NornCache, write_tensors
from ...common.jobs import digest
from ..provenance import code_digest
from ..results import note
from ..tables import Row, Tables, bootstrap, by_arm, grouped
from .arms import Arms
from .choices import SWAPS
from .documents import Corpus
from .plots import plot_text
from .results import ArmResults, open_model_results

PIECE = 256
FIRST_BIN = 512


@dataclass
class TextPair:
    name: str
    source: str
    ids: Tensor  # [2, length + 1]
    starts: list[int]  # of the scored pieces


def build_pairs(corpus: Corpus, length: int, count: int, every: int, seed: int) -> list[TextPair]:
    """Documents that do not overlap, in an order that does not depend on `count`."""
    head = corpus.tokenizer("")["input_ids"]  # a start token, for the donors that expect one
    size = length + 1 - len(head)
    blocks = list(range(0, len(corpus.ids) - size + 1, size))
    if len(blocks) < count:
        raise ValueError(f"{corpus.name} has {len(corpus.ids)} tokens, too few for {count} documents of {length}")
    random.Random(seed).shuffle(blocks)
    starts = list(range((every - 1) * PIECE, length, every * PIECE))
    pairs = []
    for first in range(0, count, 2):
        ids = [head + corpus.ids[block : block + size] for block in blocks[first : first + 2]]
        pairs.append(TextPair(f"pair {digest(ids)}", corpus.name, torch.tensor(ids), starts))
    return pairs


def hidden_states(arms: Arms, model: PreTrainedModel, served: Sequence[str], pair: TextPair) -> dict[str, Tensor]:
    """Each arm's last hidden states, [P, 2, PIECE, width]. A donor stops at its trained length."""
    ids = pair.ids[:, :-1].to(model.device)
    if model.config.model_type != "norn":
        trained = ids[:, : model.config.max_position_embeddings]
        hidden = torch.cat([model.model(row[None], use_cache=False).last_hidden_state for row in trained])
        pieces = [hidden[:, start : start + PIECE] for start in pair.starts if start + PIECE <= hidden.shape[1]]
        return {served[0]: torch.stack(pieces).cpu()}

    def advance(piece: Tensor, cache: NornCache) -> Tensor:
        return model.model(piece, cache=cache).last_hidden_state.cpu()

    cache, swaps = NornCache(), [arm for arm in served if arm in SWAPS]
    kept: dict[str, list[Tensor]] = {arm: [] for arm in served}
    for index, piece in enumerate(ids.split(PIECE, 1)):
        scored, states = index * PIECE in pair.starts, {}
        if scored and swaps and index:  # swapped afresh for each piece, or the state would fill with its own document
            states = {arm: advance(piece, state) for arm, state in arms.states(swaps, cache, cache.select([1, 0]))}
        own = advance(piece, cache)
        for arm in served if scored else ():
            kept[arm].append(states.get(arm, own))
    return {arm: torch.stack(pieces) for arm, pieces in kept.items()}


def reference(arms: Arms, name: str, pair: TextPair, results: ArmResults) -> Tensor:
    """An unquantised model's hidden states, kept on disk so that new weights need no new reading by the donor."""
    job = digest([results.identities[name], code_digest(), pair.name, pair.starts, arms.dtype])
    file = results.file.scratch_file(f"{job}.safetensors")
    if not file.exists():
        note(f"{name} as the reference, {pair.source}, {pair.name}")
        write_tensors(file, hidden_states(arms, arms.model(name, quantised=False), [name], pair), {})
    return load_file(file)[name]


def score(
    pair: TextPair, head: nn.Linear, states: dict[str, Tensor], references: dict[str, tuple[nn.Linear, Tensor]]
) -> dict[str, list[Row]]:
    """A row for each arm, piece and document. Only one piece's logits exist at a time."""

    def log_probabilities(head: nn.Linear, hidden: Tensor) -> Tensor:
        return head(hidden.to(head.weight.device)).float().log_softmax(-1)

    rows: dict[str, list[Row]] = {arm: [] for arm in states}
    for index, start in enumerate(pair.starts[: min(map(len, states.values()))]):
        for side, ids in enumerate(pair.ids):
            targets = {
                field: log_probabilities(their_head, hidden[index, side])
                for field, (their_head, hidden) in references.items()
                if index < len(hidden)
            }
            for arm, hidden in states.items():
                own = log_probabilities(head, hidden[index, side])
                figures = {"nll": F.nll_loss(own, ids[start + 1 : start + PIECE + 1].to(own.device))}
                for field, target in targets.items():
                    figures[field] = F.kl_div(own, target, reduction="batchmean", log_target=True)
                place = {"case": f"{pair.name}/{side}/{start}", "source": pair.source, "position": start}
                place["document"] = f"{pair.name}/{side}"
                rows[arm].append(place | {field: round(figure.item(), 6) for field, figure in figures.items()})
    return rows


def measure(
    arms: Arms, name: str, served: list[str], pairs: list[TextPair], results: ArmResults, donor_head: nn.Linear
) -> None:
    pairs = [pair for pair in pairs if results.lacking(served, pair.name)]
    against_itself = arms.source.is_quantised and name != "donor"
    if against_itself:
        own_head = arms.model(name, quantised=False).lm_head  # int8 reaches the head too
        for pair in pairs:  # all at once, so that each model is loaded once
            reference(arms, name, pair, results)
    for pair in pairs:
        lacking, donor = results.lacking(served, pair.name), reference(arms, "donor", pair, results)
        if name == "donor" and not arms.source.is_quantised:
            rows = score(pair, donor_head, {name: donor}, {})
        else:
            model, references = arms.model(name), {"kl": (donor_head, donor)}
            if against_itself:
                references["kl_unquantised"] = own_head, reference(arms, name, pair, results)
            rows = score(pair, model.lm_head, hidden_states(arms, model, lacking, pair), references)
        for arm in lacking:
            results.add(arm, {pair.name: rows[arm]})
        note(f"{', '.join(lacking)}, {pair.source}, {pair.name}")


def summarise(rows: list[Row]) -> Tables:
    def table(*fields: str) -> list[Row]:
        entries = []
        for labels, group in grouped(binned, *fields):
            arms = by_arm(group)
            for arm, own in arms.items():
                control = arms.get("norn" if arm in SWAPS else "window", [])
                ratio = None if arm in ("donor", "window") else bootstrap(truediv, "kl", own, control)
                entries.append(
                    {
                        **labels,
                        "arm": arm,
                        "tokens": len(own) * PIECE,
                        "perplexity": bootstrap(np.exp, "nll", own),
                        **{field: bootstrap(np.asarray, field, own) for field in ("kl", "kl_unquantised")},
                        "kl_over_norn" if arm in SWAPS else "kl_over_window": ratio,
                    }
                )
        return entries

    binned = []
    for row in rows:
        end = FIRST_BIN << (row["position"] // FIRST_BIN).bit_length()
        binned.append({**row, "from": 0 if end == FIRST_BIN else end // 2, "to": end})
    several = len({row["source"] for row in rows}) > 1
    return {"by source": table("source", "from", "to") if several else [], "by position": table("from", "to")}


@dataclass(kw_only=True)
class TextOptions:
    sources: list[str]
    length: int
    documents: int
    every: int
    seed: int


@torch.no_grad()
def run(arms: Arms, options: TextOptions, path: Path | None) -> None:
    length, documents, every, seed = options.length, options.documents, options.every, options.seed
    if documents % 2:
        raise ValueError(f"--documents must be even, since documents lend their states in pairs, not {documents}")
    if length % (PIECE * every):
        raise ValueError(f"--length must be a multiple of {PIECE} times --score-every, {PIECE * every}, not {length}")
    if PIECE * every > (limit := arms.config.max_position_embeddings):
        raise ValueError(f"--score-every {every} would score nothing within the donor's trained length, {limit}")
    arms.require_donor()
    corpora = [Corpus(arms.tokenizer, [source]) for source in options.sources] or [Corpus(arms.tokenizer, [])]
    pairs = [pair for corpus in corpora for pair in build_pairs(corpus, length, documents, every, seed)]
    settings = {"measure": "text", "length": length, "score_every": every, "seed": seed, "reference": arms.donor}
    with open_model_results(path, settings, arms, summarise, plot_text) as results:
        for pair in pairs:
            reference(arms, "donor", pair, results)
        donor_head = arms.model("donor", quantised=False).lm_head
        for name, served in arms.by_model().items():
            measure(arms, name, served, pairs, results, donor_head)
