"""Reaching a Ray cluster, or starting one on this machine, without Ray calling anyone else."""

import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from fedco.engine import machine
from fedco.errors import UserError, describe, extra

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}


@contextmanager
def connected(address: str | None) -> Iterator[machine.Room]:
    """Without an address: the cluster that this process is on, or RAY_ADDRESS, or else a new one until the end."""
    ray = extra("ray")
    with ExitStack() as stack:
        if not ray.is_initialized():
            if threading.current_thread() is threading.main_thread():  # where Ray sets its own handler
                stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            if address := address or os.environ.get("RAY_ADDRESS"):
                _join(ray, address, stack)
            else:
                _start(ray, stack)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores = [int(node.get("CPU", 0)) for node in nodes]
        yield machine.Room(sum(cores), max(cores), sum(int(node.get("GPU", 0)) for node in nodes))


def free() -> dict[str, dict[str, float]]:
    """The resources of each living node that nothing has claimed."""
    return dict(extra("ray._private.state", "ray").available_resources_per_node())


@contextmanager
def on_one_host(folder: Path) -> Iterator[None]:
    """For starting Ray's processes: they keep to loopback, and ask for a token that only this process knows."""
    # Without this file in its home, a head node asks the metadata services of three clouds where it is.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": str(folder)}
    reset = extra("ray._private.authentication_test_utils", "ray").reset_auth_token_state
    with ExitStack() as stack:
        stack.callback(reset)
        stack.enter_context(_environment(**QUIET, **settings))
        stack.enter_context(_loopback())
        reset()
        yield


@contextmanager
def private_home(folder: Path) -> Iterator[dict[str, Any]]:
    """For starting a head node. Yields the runtime environment that gives its workers their caches back."""
    home = {"env_vars": {"HOME": str(Path.home())}}
    with _environment(HOME=str(folder)):
        yield home


def _start(ray: Any, stack: ExitStack) -> None:
    # Ray's sockets lie under it, and their paths may have about a hundred characters.
    folder = Path(stack.enter_context(TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)))
    stack.enter_context(on_one_host(folder))
    stack.callback(ray.shutdown, wait_for_processes=True)
    with private_home(folder) as home:
        ray.init("local", num_cpus=machine.cores(), include_dashboard=False, runtime_env=home, **_silent())


def _join(ray: Any, address: str, stack: ExitStack) -> None:
    advice = "Give the address that `ray start --head` printed, on a machine of that cluster."
    if "://" in address:
        raise UserError(f"{address} is for Ray Client, which would pass every model through a proxy. {advice}")
    try:
        if address != "auto":  # Ray would try a wrong address for minutes
            place = urlsplit(f"//{address}")
            with socket.create_connection((place.hostname, place.port or 0), timeout=10) as probe:
                if probe.getpeername()[0] in ("127.0.0.1", "::1"):
                    stack.enter_context(_loopback())
        if not extra("ray._private.services", "ray").find_node_ids():  # without which Ray aborts the process
            raise ConnectionError("This machine is no node of it. `ray start --address ... --num-cpus 0` makes it one")
        stack.enter_context(_environment(**QUIET))
        stack.callback(ray.shutdown)
        ray.init(address, **_silent())
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UserError(f"Cannot join the Ray cluster at {address}. {describe(error)}\n{advice}") from None


def _silent() -> dict[str, Any]:
    return {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def _loopback() -> Iterator[None]:
    """Otherwise Ray finds this machine's address by opening a socket toward a public name server."""
    constants = extra("ray._private.ray_constants", "ray")
    before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        with _environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
            yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
