"""The one thread that runs the model."""

import logging
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread

from ..engine.scheduler import Engine, Job
from .errors import ApiError

logger = logging.getLogger(__name__)


class Worker:
    """Runs inside a `with` block. `submit` may be called from any thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._thread = Thread(target=self._run, name="norn-engine", daemon=True)
        self.submit: Callable[[Job], None] = self._inbox.put

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            while not (self._engine.jobs and self._inbox.empty()):
                if (job := self._inbox.get()) is None:
                    return
                self._engine.waiting.append(job)
            try:
                self._engine.step()
            except Exception as error:  # out of memory, say: the server outlives the requests it was running
                logger.exception("the model failed")
                for job in self._engine.drop_running():
                    job.emit(ApiError(500, f"the model failed with {type(error).__name__}; see the server's log"))
