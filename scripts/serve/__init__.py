"""`norn serve`: a chat page and the OpenAI and Ollama APIs over one model."""

import os
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..common.arguments import Device, Dtype, EightBit, FourBit, Model
from ..common.process import in_a_passing_thread

if TYPE_CHECKING:
    from .service import Service

MB = 10**6


@dataclass(frozen=True)
class Limits:
    max_batch: int = 8
    max_queue: int = 64
    max_prompt_tokens: int = 1_000_000
    max_body_mb: float = 8
    snapshot_mb: float = 1000
    max_pictures: int = 64
    max_reply_tokens: int = 32_768
    max_wait_seconds: float = 600
    timeout_seconds: float = 30


@dataclass(frozen=True)
class Access:
    api_keys: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    loopback: bool = True


def bind(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads, so that a taken one shows at once, on any system."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_keys: Annotated[
        list[str] | None,
        typer.Option("--api-key", envvar="NORN_API_KEY", help="A bearer token, with snapshots of its own. Repeatable."),
    ] = None,
    origins: Annotated[
        list[str] | None, typer.Option("--allow-origin", help="A web origin that may call the server. Repeatable.")
    ] = None,
    max_batch: Annotated[int, typer.Option(min=1, help="Requests that run together.")] = Limits.max_batch,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait; more get 429.")] = Limits.max_queue,
    max_prompt_tokens: Annotated[int, typer.Option(min=1, help="More get 413.")] = Limits.max_prompt_tokens,
    max_body_mb: Annotated[float, typer.Option(min=0.001, help="More get 413.")] = Limits.max_body_mb,
    max_pictures: Annotated[int, typer.Option(min=0, help="In a request; more get 413.")] = Limits.max_pictures,
    max_reply_tokens: Annotated[int, typer.Option(min=1, help="A reply ends there.")] = Limits.max_reply_tokens,
    max_wait_seconds: Annotated[float, typer.Option(min=1, help="In the queue; then 429.")] = Limits.max_wait_seconds,
    timeout_seconds: Annotated[
        float, typer.Option(min=1, help="For a client that has stopped sending or reading.")
    ] = Limits.timeout_seconds,
    snapshot_mb: Annotated[float, typer.Option(min=0, help="RAM for states to resume from.")] = Limits.snapshot_mb,
    replicas: Annotated[int | None, typer.Option(min=1, help="Run this many copies of the model on Ray Serve.")] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="The Ray cluster for them.", show_default="a Ray of its own, on loopback")
    ] = None,
    draft: Annotated[bool, typer.Option(help="Write quotations several tokens at a time.")] = True,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
    eight_bit: EightBit = False,
) -> None:
    """Serve a model to a browser, and to OpenAI and Ollama clients."""
    listener = bind(host, port)
    keys = tuple(filter(None, api_keys or ()))
    access = Access(keys, tuple(origins or ()), ip_address(listener.getsockname()[0]).is_loopback)
    if not (access.loopback or keys):
        raise ValueError(f"other machines can reach --host {host}, so it needs a key: set NORN_API_KEY or --api-key")
    if ray_address and replicas is None:
        raise ValueError("--ray-address needs --replicas")

    limits = Limits(
        max_batch,
        max_queue,
        max_prompt_tokens,
        max_body_mb,
        snapshot_mb,
        max_pictures,
        max_reply_tokens,
        max_wait_seconds,
        timeout_seconds,
    )
    is_local = Path(model).exists()
    name = Path(model).resolve().name if is_local else model
    source = os.path.abspath(model) if is_local else model
    load = partial(_load_service, source, name, limits, draft, device, dtype, four_bit, eight_bit)
    address, port = f"[{host}]" if ":" in host else host, listener.getsockname()[1]
    with ExitStack() as stack:
        if replicas is None:
            from .app import make_server

            server = make_server(load(), access)
        else:
            from .gateway import make_gateway
            from .replicas import running_replicas

            app_name = f"norn-{socket.gethostname()}-{port}"
            started = running_replicas(replicas, load, access, limits, app_name, on_gpu=device != "cpu", at=ray_address)
            server = make_gateway(stack.enter_context(started), replicas, access, limits)
        typer.echo(f"Serving {name} at http://{address}:{port}", err=True)
        server.run([listener])


def _load_service(
    model: str, name: str, limits: Limits, draft: bool, device: str, dtype: str, four_bit: bool, eight_bit: bool
) -> "Service":
    """Runs in this process, or in each replica."""
    from ..common.loading import load_for_replies, load_processor, load_tokenizer
    from .service import Service

    def load() -> Service:
        processor, norn = load_processor(model), load_for_replies(model, device, dtype, four_bit, eight_bit)
        return Service(norn, load_tokenizer(model), name, limits, processor)

    # Each thread that has used torch keeps an OpenMP team. With two teams alive, their threads sleep between
    # operations, which costs a quarter of the decoding speed. So the thread that loads is one that ends.
    service = in_a_passing_thread(load)
    service.engine.drafts &= draft
    return service
