"""`norn train projector`: both stages, and the finished folder."""

import random
from pathlib import Path
from typing import Any, NamedTuple

from ...contents_norn import CARD
from ...processing_norn import NornProcessor
from ..common.loading import load_config, load_norn, load_projector_processor, load_stored
from ..convert.projector_file import ON_THE_CARD, ProjectorFile
from ..train.run import TrainingRun
from .alignment import Alignment, StandardisedProjector
from .answering import ConversationLoss, TrainedProjector
from .examples import BOX_STEP, Example, from_scene, read_examples
from .features import Features
from .scenes import COLOURS, SHAPES, draw_scenes

SAVE_EVERY = 20
NAMED_ON_CARD = 100  # concepts


class ProjectorPlan(NamedTuple):
    data: list[str]
    scenes: int
    text: list[str]
    align_steps: int


def run(name: str, job: TrainingRun, plan: ProjectorPlan, save_weights: Path | None, four_bit: bool) -> None:
    processor, config, recipe = load_projector_processor(name), load_config(name), job.recipe
    if config.memory_layers and not config.memory_fade_in:
        raise ValueError(f"{name} uses its memory inside the window, which this command leaves out; use Trainer")
    if config.early_exit or config.depth_buffer:
        raise ValueError(f"{name} has early_exit or depth_buffer, which this command cannot train through; use Trainer")
    examples = [example for source in plan.data for example in read_examples(source)]
    examples += map(from_scene, draw_scenes(plan.scenes, f"training {recipe.seed}"))
    model = load_norn(name, job.device, job.dtype, four_bit, unquantised=["lm_head", "model.vision"]).requires_grad_(
        False
    )
    features = Features(model.model.vision, processor, examples)

    projector = StandardisedProjector(model.model.vision.projector, features)
    alignment = Alignment(model, processor.tokenizer, examples, features)
    job.processes.print(f"Stage one: {plan.align_steps} steps on {len(alignment.usable)} pictures")
    alignment.train(projector, plan.align_steps, recipe.seed)
    if recipe.steps:
        job.processes.print(f"Stage two: {recipe.steps} steps on {len(examples)} pictures")
        trained = TrainedProjector(
            projector, ConversationLoss(model, processor, examples, alignment, plan.text, recipe.seed)
        )
        rng = random.Random(recipe.seed)
        seeds = [{"seeds": [rng.getrandbits(62)]} for _ in range(recipe.steps * recipe.batch)]
        job.train(trained, seeds, [plan, config.weights_id, [file.stem for file in features.files]])
    if job.processes.is_main_process:
        _write(name, projector.plain_weights(), processor, _knows(examples, plan), job, save_weights)
    job.processes.wait_for_everyone()


def _write(
    name: str, weights: dict[str, Any], processor: NornProcessor, knows: str, job: TrainingRun, alone: Path | None
) -> None:
    model = load_stored(name)
    model.model.vision.projector.load_state_dict(weights)
    if CARD in model.carried_files:
        model.carried_files = {
            **model.carried_files,
            CARD: ON_THE_CARD.sub(lambda _: knows, model.carried_files[CARD].decode()).encode(),
        }
    job.write(model, processor)
    if alone:
        ProjectorFile.of(model, knows).save(alone)


def _knows(examples: list[Example], plan: ProjectorPlan) -> str:
    concepts = sorted({example.concept for example in examples if example.concept})
    labelled = sum(bool(example.concept) for example in examples)
    lines = [
        "It knows only what it was last trained on, and answers about any other picture as if it were one of these:",
        "",
    ]
    if concepts:
        more = f" and {len(concepts) - NAMED_ON_CARD:,} more" if len(concepts) > NAMED_ON_CARD else ""
        lines.append(
            f"- {labelled:,} pictures of {len(concepts):,} concepts: {', '.join(concepts[:NAMED_ON_CARD])}{more}."
        )
    if described := len(examples) - labelled - plan.scenes:
        lines.append(f"- {described:,} pictures with captions or questions.")
    if plan.scenes:
        lines.append(
            f"- {plan.scenes:,} generated scenes of one shape on a plain ground: its colour ({', '.join(COLOURS)}), "
            f"its kind ({', '.join(SHAPES)}), its side, and its box in steps of {BOX_STEP}."
        )
    return "\n".join(lines)
