"""The three sizes of the bench. Within a task, every arm has the same parameters, data, steps and rates."""

from typing import Any, NamedTuple

from ....common.data import read_documents
from .arms import ARMS
from .problems import Characters, Induction, Recall, SelectiveCopy, Task


class Shape(NamedTuple):
    """The transformer, and the sizes of what the other arms have in place of its full attention."""

    width: int
    layers: int
    window: int
    memory_layers: tuple[int, ...]
    matrix_heads: tuple[int, int, int]  # heads, their width, and delta's features
    hrr_heads: tuple[int, int, int]  # heads, their width, and copies

    def fields(self, memory_type: str) -> dict[str, Any]:
        heads, head_dim, size = self.hrr_heads if memory_type == "hrr" else self.matrix_heads
        return {
            "hidden_size": self.width,
            "intermediate_size": 8 * self.width // 3,
            "num_hidden_layers": self.layers,
            "num_attention_heads": max(2, self.width // 64),
            "tie_word_embeddings": True,
            "sliding_window": self.window,
            "num_sinks": 0,
            "num_slots": 0,
            "memory_layers": self.memory_layers,
            "memory_heads": heads,
            "memory_head_dim": head_dim,
            "memory_copies" if memory_type == "hrr" else "memory_feature_dim": size,
        }


class TaskPlan(NamedTuple):
    task: Task
    shape: Shape
    steps: int
    rows: int  # a step
    rates: tuple[float, ...] = (4e-3, 1.2e-2)
    test_rows: int = 128  # at each size
    arms: tuple[str, ...] = ("transformer", "window", "hrr", "delta", "rotation", "unitary")  # unless others are named


QUARTER = Shape(32, 2, 4, memory_layers=(0,), matrix_heads=(2, 16, 64), hrr_heads=(1, 64, 24))
SYNTHETIC = Shape(64, 2, 16, memory_layers=(0,), matrix_heads=(2, 32, 256), hrr_heads=(1, 128, 64))
LANGUAGE = Shape(256, 4, 16, memory_layers=(1, 3), matrix_heads=(4, 32, 256), hrr_heads=(2, 64, 16))
SMALL_LANGUAGE = Shape(64, 2, 16, memory_layers=(1,), matrix_heads=(1, 32, 256), hrr_heads=(1, 32, 16))
# Copying takes two memories in turn: one to skip the blanks, and one to look up what came next.
QUARTER_COPYING = QUARTER._replace(memory_layers=(0, 1), matrix_heads=(2, 8, 32), hrr_heads=(2, 16, 8))
COPYING = SYNTHETIC._replace(memory_layers=(0, 1), matrix_heads=(2, 32, 64), hrr_heads=(2, 32, 16))

INDUCTION = Induction(trained_sizes=(64, 128, 256), tested_sizes=(64, 128, 256))
LENGTH = Induction(trained_sizes=(64,), tested_sizes=(64, 128, 256, 512))

QUICK_TASKS = {
    "recall": TaskPlan(Recall(32, 128), QUARTER, 200, 8, arms=tuple(ARMS)),
    "induction": TaskPlan(INDUCTION, QUARTER, 120, 6, test_rows=64),
    "length": TaskPlan(LENGTH, QUARTER, 160, 8, test_rows=64),
    "copy": TaskPlan(SelectiveCopy(4), QUARTER_COPYING, 200, 32, rates=(2e-3, 4e-3)),
    "spaced-copy": TaskPlan(SelectiveCopy(4, evenly_spaced=True), QUARTER_COPYING, 120, 32, rates=(2e-3, 4e-3)),
    "characters": TaskPlan(Characters(64), QUARTER._replace(memory_layers=(1,)), 200, 8, test_rows=256),
}
SMALL_TASKS = {
    "recall": TaskPlan(Recall(128, 512), SYNTHETIC, 500, 8, rates=(3e-3, 6e-3), arms=tuple(ARMS)),
    "induction": TaskPlan(INDUCTION, SYNTHETIC, 200, 8),
    "length": TaskPlan(LENGTH, SYNTHETIC, 200, 8),
    "copy": TaskPlan(SelectiveCopy(16), COPYING, 4000, 16, rates=(1.5e-3, 3e-3)),
    "spaced-copy": TaskPlan(SelectiveCopy(16, evenly_spaced=True), COPYING, 1000, 16, rates=(1.5e-3, 3e-3)),
    "characters": TaskPlan(Characters(256), SMALL_LANGUAGE, 600, 4, rates=(3e-3, 6e-3)),
}
_RECIPE: dict[str, Any] = {"rows": 64, "rates": (1e-3, 2e-3), "test_rows": 2048}
PUBLISHED_TASKS = {name: plan._replace(steps=20_000, **_RECIPE) for name, plan in SMALL_TASKS.items()} | {
    "characters": TaskPlan(Characters(256), LANGUAGE, 12_000, **_RECIPE)
}
SETTINGS = {"quick": QUICK_TASKS, "small": SMALL_TASKS, "published": PUBLISHED_TASKS}


def plan_for(setting: str, name: str, sources: list[str]) -> TaskPlan:
    """`sources` hold the character model's text."""
    plan = SETTINGS[setting][name]
    if sources and isinstance(plan.task, Characters):
        return plan._replace(task=Characters(plan.task.context, "\n\n".join(read_documents(sources))))
    return plan
