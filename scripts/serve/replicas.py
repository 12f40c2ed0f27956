"""Runs the app as Ray Serve replicas, on a Ray of its own or on a cluster."""

import asyncio
import logging
import math
import os
import secrets
import site
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from starlette.types import Message, Scope

from ..common.process import LARGE_BLOCK
from . import Access, Limits

if TYPE_CHECKING:
    from .service import Service

ROUTER = "ray.serve.experimental.consistent_hash_router:ConsistentHashRouter"
REPLICA_HEADER = b"x-norn-replica"


class Replica:
    def __init__(self, load: Callable[[], Service], access: Access) -> None:
        from ray import serve

        from .app import make_app

        _listen_at_the_nodes_address()
        bytes(LARGE_BLOCK)  # as `run_program` does
        service = load()
        service.worker.__enter__()  # until the process ends
        self._app = make_app(service, replace(access, loopback=False))  # the gateway knows which names are its own
        self._name = serve.get_replica_context().replica_id.unique_id.encode()

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """The app's ASGI messages for one request. Cancelling the call stops the work."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        running = asyncio.ensure_future(self._app(scope, received.get, sent.put))
        running.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while message := await sent.get():
                if message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (REPLICA_HEADER, self._name)]
                yield message
            await running
        finally:
            running.cancel()


def _listen_at_the_nodes_address() -> None:
    """Serve opens a gRPC port in each replica, on every interface, and has no setting for it."""
    import ray
    from ray._common.network_utils import build_address
    from ray.serve._private import replica

    add_port, address = replica.add_port_to_grpc_server, build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)  # type: ignore[assignment]


@contextmanager
def running_replicas(
    count: int,
    load: Callable[[], Service],
    access: Access,
    limits: Limits,
    name: str,
    *,
    on_gpu: bool,
    at: str | None,
) -> Iterator[Any]:
    """Yields the replicas' handle. `at` is a cluster's address, on which the application is called `name`."""
    # Ray reads its settings as it is imported.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_SERVE_LOG_TO_STDERR", "0")  # they still go to its files
    if at is None:
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Serve trips its own
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: stay on loopback, and look for no route
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}  # its ports run any code
    import ray
    from ray import serve
    from ray.serve.config import RequestRouterConfig

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    quiet = {"enable_access_log": False}
    with ExitStack() as stack:
        if at is None:
            _start_ray(Path(stack.enter_context(TemporaryDirectory())))
        else:
            ray.init(at, logging_level="ERROR")
        stack.callback(ray.shutdown)
        serve.start(proxy_location="Disabled", logging_config=quiet)
        stack.callback(serve.delete, name)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        deployment = serve.deployment(
            Replica,
            num_replicas=count,
            ray_actor_options=share_of(nodes, count, on_gpu),
            max_ongoing_requests=limits.max_batch + limits.max_queue,
            request_router_config=RequestRouterConfig(request_router_class=ROUTER),
            max_constructor_retry_count=1,
            graceful_shutdown_wait_loop_s=0.1,
        )
        try:
            handle = serve.run(deployment.bind(load, access), name=name, route_prefix=None, logging_config=quiet)
        except RuntimeError as error:
            (status,) = serve.status().applications[name].deployments.values()
            cause = status.message.strip().rpartition("\n")[2]  # the end of the replica's traceback
            raise OSError(f"a replica could not start: {cause}") from error
        yield handle


def _start_ray(home: Path) -> None:
    """Even with statistics off, Ray probes cloud metadata addresses unless its home folder describes a cluster."""
    import ray

    (home / "ray_bootstrap_config.yaml").write_text("{}")
    real = {variable: os.environ.get(variable, str(Path.home())) for variable in ("HOME", "USERPROFILE")}
    os.environ |= {"PYTHONUSERBASE": site.getuserbase(), **dict.fromkeys(real, str(home))}
    try:
        ray.init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},  # which it would also ask about
            runtime_env={"env_vars": real},  # the replicas' home has the Hub's cache
            logging_level="ERROR",
        )
    finally:
        os.environ |= real


def share_of(nodes: list[dict[str, float]], count: int, on_gpu: bool) -> dict[str, float]:
    """What each replica reserves, so that all fit: an equal part of the smallest node, with at most one GPU."""
    with_gpus = [node for node in nodes if on_gpu and node.get("GPU")]
    nodes = with_gpus or [node for node in nodes if node.get("CPU")]
    each = math.ceil(count / len(nodes))

    def part(resource: str) -> float:
        amount = min(node.get(resource, 0) for node in nodes)
        return amount and (amount // each or 1000 // math.ceil(each / amount) / 1000)

    return {"num_cpus": part("CPU"), "num_gpus": min(part("GPU"), 1) if with_gpus else 0}
