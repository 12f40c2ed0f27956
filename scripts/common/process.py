"""Settings of the whole process, which only a program's entry point may change. Imports nothing heavy."""

import os
from collections.abc import Callable

from .errors import plain_errors

LARGE_BLOCK = 31 * 2**20  # bytes; glibc ignores a block of over 32 MiB


def run_program(program: Callable[[], object]) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # transformers would draw one for every load and save
    # glibc hands freed memory back to the system, to be faulted in again by every layer, until it has seen a large
    # block go. It then keeps twice that much, which makes prefill a sixth faster.
    bytes(LARGE_BLOCK)
    with plain_errors():
        program()
