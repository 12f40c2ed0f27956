"""The models that are compared. Imports nothing heavy."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from transformers import PreTrainedModel


class Arm(NamedTuple):
    name: str
    overrides: dict[str, Any] | None  # NornConfig fields; None is transformers' own Llama, with full attention
    optimizer: Callable[[PreTrainedModel, float], Optimizer] | None = (
        None  # from the model and the peak learning rate; default: AdamW
    )


_DELTA = {"memory_type": "delta"}
ARMS = {
    arm.name: arm
    for arm in (
        Arm("transformer", None),
        Arm("window", {"memory_layers": []}),
        Arm("hrr", {}),
        Arm("delta", _DELTA),
        Arm("rotation", {"memory_type": "rotation"}),
        Arm("unitary", {"memory_type": "unitary"}),
        Arm("verace", {"memory_type": "rotation", "second_memory_type": "unitary"}),
        Arm("delta-none", {**_DELTA, "memory_features": "none"}),
        Arm("delta-rand-linear", {**_DELTA, "memory_features": "rand_linear"}),
        Arm("delta-decay", {**_DELTA, "memory_decay": True}),
        Arm("delta-shared-conv", {**_DELTA, "memory_shared_conv": True}),
        Arm("delta-no-conv", {**_DELTA, "memory_key_conv": False}),
        Arm("delta-no-window", {**_DELTA, "sliding_window": 0}),
        Arm("hrr-short-retention", {"memory_long_retention": False}),
        Arm("hrr-no-conv", {"memory_key_conv": False}),
        Arm("hrr-raw-keys", {"memory_unit_keys": False}),
        Arm("hrr-one-copy", {"memory_copies": 1}),
        Arm("hrr-no-window", {"sliding_window": 0}),
    )
}
