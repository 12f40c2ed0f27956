"""Settings of the whole process, which only a program's entry point may change. Imports nothing heavy."""

import gc
import os
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread

from .errors import plain_errors

LARGE_BLOCK = 31 * 2**20  # bytes; glibc ignores a block of over 32 MiB
FULL_COLLECTION_EVERY = 200  # collections of the middle generation; Python's own is 10


def run_program(program: Callable[[], object]) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # transformers would draw one for every load and save
    # glibc hands freed memory back to the system, to be faulted in again by every layer, until it has seen a large
    # block go. It then keeps twice that much, which makes prefill a sixth faster.
    bytes(LARGE_BLOCK)
    # torch and transformers bring many objects that never go, and every full collection walks them all.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_EVERY)
    with plain_errors():
        program()


def in_a_passing_thread[Result](work: Callable[[], Result]) -> Result:
    """Unlike with an executor, Ctrl-C does not wait for the work."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    return outcome.result()
