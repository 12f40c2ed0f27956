"""The steps of a conversion, in order."""

import shutil
from pathlib import Path

from ...files_norn import locked
from ..common.files import staged_model_folder
from .added import AddedWeights
from .chat_format import make_generation_config, make_tokenizer, system_markers
from .donor import Donor
from .fitting import FitOptions, fit
from .recall import describe_vocabulary
from .repository import write_repository
from .sizing import CacheSizes, cache_bytes, make_config
from .vision import VisionChoices, keep_vision, make_vision


def run(
    donor: Donor,
    out: Path,
    sizes: CacheSizes,
    weights: Path | FitOptions,
    vision_choices: VisionChoices | None,
    save_weights: Path | None,
) -> None:
    if vision_choices and (donor.bare_config.layer_kinds or donor.bare_config.layers_without_rope):
        raise ValueError(f"--vision needs a donor whose layers all attend alike, and {donor.name}'s do not")
    if vision_choices and donor.family.keeps_vision:
        raise ValueError(f"{donor.name} has vision of its own, which is kept; leave --vision out")
    tokenizer = make_tokenizer(donor)
    generation, vocabulary = make_generation_config(donor, tokenizer), describe_vocabulary(tokenizer)
    given = AddedWeights.load(weights, donor) if isinstance(weights, Path) else None
    markers = system_markers(tokenizer) | vocabulary.settings
    vision = make_vision(vision_choices, donor, tokenizer) if vision_choices else None
    out = out.resolve()
    vision = keep_vision(donor, tokenizer) if donor.family.keeps_vision else vision
    config = make_config(
        donor, sizes, given.notes["settings"] if given else {}, markers, vision.settings if vision else {}
    )
    vision_bytes = sum(tensor.nbytes for tensor in vision.tensors.values()) if vision else 0
    _check_room(out, donor.num_parameters * donor.dtype.itemsize + vision_bytes)

    checkpoint = out.with_name(f".{out.name}.resume")
    try:
        if isinstance(weights, FitOptions):
            given = fit(donor, config, tokenizer, weights, checkpoint)
        assert given is not None
        added = given.for_config(config)
        if save_weights:
            added.save(save_weights)
        if config.archive_tokens:
            added = added._replace(tensors=added.tensors | vocabulary.tensors)
        else:
            config.update({name: getattr(type(config), name) for name in vocabulary.settings})
        with staged_model_folder(out) as folder:
            write_repository(folder, donor, config, generation, tokenizer, added, vision)
    except OSError as error:
        if checkpoint.exists():
            raise OSError(
                f"{error}. The fitting so far is kept in {checkpoint}; run the same command to resume"
            ) from None
        raise
    with locked(checkpoint):  # which also clears a half-written one
        checkpoint.unlink(missing_ok=True)
    print(
        f"Wrote {out}: window {config.sliding_window}, {config.num_sinks} sinks, {config.num_slots} slots, "
        f"an archive of {config.archive_tokens:,} tokens; "
        f"the state takes at most {cache_bytes(config) / 1e6:.1f} MB in bfloat16"
    )


def _check_room(out: Path, needed: int) -> None:
    free = shutil.disk_usage(next(parent for parent in out.parents if parent.exists())).free
    if free < needed:
        raise OSError(f"no space left for {out}: it needs over {needed / 1e6:.1f} MB, and {free / 1e6:.1f} MB are free")
