"""The one thread that runs the model."""

from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread

from ..engine.scheduler import Engine, Job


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
        while self._take_jobs():
            self._step()

    def _take_jobs(self) -> bool:
        """Waits until the engine has work; False means stop. No variable holds a finished job during the wait."""
        while not (self._engine.jobs and self._inbox.empty()):
            if (job := self._inbox.get()) is None:
                return False
            self._engine.waiting.append(job)
        return True

    def _step(self) -> None:
        try:
            self._engine.step()
        except Exception as error:  # the batch's own call ran out of memory, say: the server outlives its requests
            for job in self._engine.drop_running():
                job.emit(error)
