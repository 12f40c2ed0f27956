"""Turns what a user can put right into one line and a non-zero exit. A bug keeps its traceback."""

import dis
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

EXTRAS = {
    "PIL": "vision",
    "Stemmer": "eval",
    "accelerated_scan": "bench",
    "bitsandbytes": "nf4",
    "llguidance": "serve",
    "bm25s": "eval",
    "datasets": "train",
    "fastapi": "serve",
    "fla": "bench",
    "gguf": "gguf",
    "joblib": "bench",
    "lm_eval": "eval",
    "matplotlib": "eval",
    "openai": "eval",
    "peft": "train",
    "psutil": "eval",
    "pydantic": "serve",
    "ray": "replicas",
    "reasoning_gym": "eval",
    "starlette": "serve",
    "triton": "kernels",
    "uvicorn": "serve",
    "wonderwords": "eval",
}
CHECK_USERS_INPUT = ("norn", "__main__", "transformers", "huggingface_hub", "datasets", "accelerate", "peft", "lm_eval")


def how_to_install(extra: str) -> str:
    return f"In Norn's checkout, run: pip install '.[{extra}]'"


@contextmanager
def plain_errors() -> Iterator[None]:
    """NORN_TRACEBACK=1 lets every error through."""
    try:
        yield
    except (ImportError, OSError, ValueError) as error:
        if os.environ.get("NORN_TRACEBACK", "0") not in ("", "0"):
            raise
        if isinstance(error, ModuleNotFoundError) and (package := (error.name or "").partition(".")[0]) in EXTRAS:
            sys.exit(f"norn: this needs {package}. {how_to_install(EXTRAS[package])}")
        if isinstance(error, OSError | UnicodeError) or _is_refusal(error):
            sys.exit(f"norn: {' '.join(str(error).split())}")
        raise


def _is_refusal(error: Exception) -> bool:
    """A check raised it on purpose, where a bug trips over an operation such as `int("")` or `a, b = []`."""
    frame, line = list(walk_tb(error.__traceback__))[-1]
    raises = (op.positions for op in dis.get_instructions(frame.f_code) if op.opname == "RAISE_VARARGS")
    on_purpose = any(place and place.lineno == line for place in raises)
    return on_purpose and frame.f_globals["__name__"].partition(".")[0] in CHECK_USERS_INPUT
