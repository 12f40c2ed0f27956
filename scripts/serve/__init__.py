"""`norn serve`: a chat page and the OpenAI and Ollama APIs over one model."""

import socket
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

import typer

from ..common.arguments import Device, Dtype, FourBit, Model

MB = 10**6


@dataclass(frozen=True)
class Limits:
    max_batch: int = 8
    max_queue: int = 64
    max_prompt_tokens: int = 1_000_000
    max_body_mb: float = 8
    snapshot_mb: float = 1000
    max_pictures: int = 32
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
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
) -> None:
    """Serve a model to a browser, and to OpenAI and Ollama clients."""
    listener = bind(host, port)
    keys = tuple(filter(None, api_keys or ()))
    access = Access(keys, tuple(origins or ()), ip_address(listener.getsockname()[0]).is_loopback)
    if not (access.loopback or keys):
        raise ValueError(f"other machines can reach --host {host}, so it needs a key: set NORN_API_KEY or --api-key")

    from ..common.loading import load_norn, load_processor, load_tokenizer
    from .app import make_server
    from .service import Service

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
    name = Path(model).resolve().name if Path(model).exists() else model
    processor = load_processor(model)
    service = Service(
        load_norn(model, device, dtype, four_bit, only_generates=True), load_tokenizer(model), name, limits, processor
    )
    server = make_server(service, access)
    address = f"[{host}]" if ":" in host else host
    typer.echo(f"Serving {name} at http://{address}:{listener.getsockname()[1]}", err=True)
    server.run([listener])
