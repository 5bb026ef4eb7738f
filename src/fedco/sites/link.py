"""The one adapter to NVFlare's CellNet: a site sends bytes over mutual TLS, and the coordinator answers with bytes.

CellNet is no promised API. What is relied on here was read in its 2.9 source, and `tests/sites` holds it to that.
"""

import logging
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event
from typing import Any
from urllib.parse import urlsplit

from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from nvflare.fuel.f3.cellnet.defs import Encoding, MessagePropKey, MessageType
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey as Header
from nvflare.fuel.f3.drivers import aio_http_driver, net_utils
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.sfm import conn_manager
from nvflare.fuel.f3.stats_pool import StatsPoolManager

from fedco.config import MAX_SITES
from fedco.errors import UserError
from fedco.sites.trust import COORDINATOR, PEM, Credentials

PORT = 7243
MAX_MESSAGE = 3 << 20
"""The coordinator closes a connection that announces more. A site's WebSocket does so at 4 MiB."""
TIMEOUT = 60.0
"""Seconds after which a site takes a silent link for cut, and dials again."""
DIALLING = 15.0
CHANNEL = "fedco"

_credentials: dict[str, Credentials] = {}
"""By the path of their key, which is what CellNet hands back."""


class Unreachable(Exception):
    """The call may have arrived or not."""


@contextmanager
def listening(address: str, credentials: Credentials, answer: Callable[[str, bytes], bytes]) -> Iterator[None]:
    """`answer` gets the common name of a caller's certificate and its bytes, in a thread of its own."""
    host, port = _place(address)
    try:  # CellNet would try a taken port for ever, in silence
        socket.create_server((host, port)).close()
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}. Give another --listen.") from None

    def respond(message: Message) -> Message:
        return Message({}, answer(message.get_prop(MessagePropKey.COMMON_NAME), bytes(message.payload)))

    cell = _cell(host, port, credentials, "server", MessageType.REQ)
    cell.register_request_cb(channel=CHANNEL, topic=CHANNEL, cb=respond)
    cell.start()
    try:
        yield
    finally:
        _stop(cell)


class Line:
    """A site's connection. It opens no port, takes no request, and dials again when the link breaks."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self._place, self._credentials, self._up = _place(address), credentials, Event()
        self.cell = _cell(*self._place, credentials, "client", MessageType.REPLY)
        self.cell.set_cell_connected_cb(lambda _: self._up.set())
        self.cell.set_cell_disconnected_cb(self._lost)

    def call(self, message: bytes) -> bytes:
        if not self._up.is_set():
            self._dial()
        reply = self.cell.send_request(CHANNEL, CHANNEL, COORDINATOR, Message({}, message), TIMEOUT)
        if reply.get_header(Header.RETURN_CODE) != "ok":
            self._hang_up()
            raise Unreachable("The connection broke")
        return bytes(reply.payload)

    def close(self) -> None:
        self._hang_up()
        _stop(self.cell)

    def _dial(self) -> None:
        """With a handshake of its own first, since CellNet does not say why a connection fails."""
        try:
            with socket.create_connection(self._place, timeout=DIALLING) as plain:
                _context(self._credentials, server=False).wrap_socket(plain).close()
        except ssl.SSLCertVerificationError:
            place, file = ":".join(map(str, self._place)), self._credentials.certificate
            raise UserError(f"{place} is not the coordinator of the federation that made {file}.") from None
        except OSError as error:
            raise Unreachable(error.strerror or str(error)) from None
        if not self.cell.running:
            self.cell.start()
        if not self._up.wait(DIALLING):
            raise Unreachable("It answers, but takes no connection")

    def _hang_up(self) -> None:
        """At once. To close a WebSocket would wait for an answer that a cut link never brings."""
        for link in [one.conn for one in list(self.cell.communicator.conn_manager.sfm_conns.values())]:
            link.aio_context.loop.call_soon_threadsafe(link.websocket._writer.transport.abort)
        self._up.clear()

    def _lost(self, _: object) -> None:
        self._up.clear()
        for waiter in list(self.cell.waiters.values()):  # which would otherwise sit out its timeout
            waiter.set()


def _cell(host: str, port: int, credentials: Credentials, role: str, takes: str) -> CoreCell:
    _credentials[str(credentials.key)] = credentials
    # These are CellNet's for the whole process.
    logging.getLogger("nvflare").setLevel(logging.CRITICAL)
    net_utils.get_ssl_context = _context_for
    aio_http_driver.MAX_FRAME_SIZE = MAX_MESSAGE
    conn_manager.FRAME_THREAD_POOL_SIZE = 2 * MAX_SITES  # a site that waits for work holds one
    conn_manager.MAX_WAIT = 2
    files = dict.fromkeys(("ca_cert", f"{role}_cert"), str(credentials.certificate))
    files[f"{role}_key"] = str(credentials.key)
    name = credentials.identity
    cell = CoreCell(name, f"https://{host}:{port}", True, {**files, "connection_security": "mtls"})
    # Cells that find each other in this table would skip the network, and with it the certificates.
    del CoreCell.ALL_CELLS[name]
    for pool in [pool for pool in StatsPoolManager.pools if pool.endswith(f"@{name.lower()}")]:
        StatsPoolManager.delete_pool(pool)  # or this name could not be used again

    def screen(message: Message) -> Message | None:
        """Drops what would be passed on to another site, or decoded as objects, or is not from whom it says."""
        sender = message.get_prop(MessagePropKey.COMMON_NAME)
        wanted = {Header.ORIGIN: sender, Header.FROM_CELL: sender, Header.DESTINATION: name, Header.MSG_TYPE: takes}
        wanted |= {Header.CHANNEL: CHANNEL, Header.PAYLOAD_ENCODING: Encoding.BYTES, Header.SECURE: False}
        sound = all(message.get_header(key) == value for key, value in wanted.items())
        return None if sound and sender and message.payload else Message()

    cell.add_incoming_filter(channel="*", topic="*", cb=screen)
    return cell


def _stop(cell: CoreCell) -> None:
    cell.agents.clear()  # or it would wait for answers to its farewell
    cell.stop()


def _context_for(params: dict[str, Any], server: bool) -> ssl.SSLContext:
    return _context(_credentials[params["server_key" if server else "client_key"]], server)


def _context(credentials: Credentials, server: bool) -> ssl.SSLContext:
    """CellNet's own would let a site trust every public authority as well, and check no host name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3  # which also hides the certificates' names
    context.check_hostname = False  # the federation has signed one certificate for a server
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=credentials.authority.public_bytes(PEM).decode())
    context.load_cert_chain(credentials.certificate, credentials.key)
    return context


def _place(address: str) -> tuple[str, int]:
    try:
        found = urlsplit(f"//{address.strip()}")
        if found.hostname and found.netloc == address.strip() and not {"[", "@"} & {*address} and found.port != 0:
            return found.hostname, found.port or PORT
    except ValueError:
        pass
    raise UserError(f"{address!r} is no address. Give HOST or HOST:PORT, with a host name or an IPv4 address.")
