"""Who belongs to a federation: its authority, and the certificates that it has signed and not revoked."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedco.config import MAX_SITES
from fedco.errors import UserError, unknown

COORDINATOR = "server"
"""CellNet's name for it."""
SITE_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}"
YEARS = 10
MAX_FILE = 1 << 16
PEM = serialization.Encoding.PEM


class Credentials(NamedTuple):
    identity: str
    """The certificate's common name. A site's ends in a serial number, so a new certificate revives no revoked one."""
    certificate: Path
    """The holder's own, followed by the authority's."""
    key: Path
    authority: x509.Certificate

    @classmethod
    def read(cls, certificate: Path, key: Path | None = None) -> "Credentials":
        key = key or certificate.with_suffix(".key")
        chain = _read(certificate, x509.load_pem_x509_certificates, "a certificate from `fedco federation admit`")
        if len(chain) != 2:
            raise UserError(f"{certificate} is not a certificate from `fedco federation admit`.")
        if _private(key).public_key() != chain[0].public_key():
            raise UserError(f"{key} is not the key for which {certificate} was made.")
        if not chain[0].not_valid_before_utc <= datetime.now(UTC) <= chain[0].not_valid_after_utc:
            raise UserError(f"{certificate} is not valid today. Check this machine's clock, or have a new one made.")
        return cls(_common_name(chain[0]), certificate, key, chain[1])

    @property
    def name(self) -> str:
        return self.identity.partition("~")[0]


class Federation:
    """A folder on the coordinator's machine."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "sites").is_dir() or not (folder / "coordinator.crt").is_file():
            raise UserError(f"{folder} is no federation. Make one with `fedco federation create`.")
        self.credentials = Credentials.read(folder / "coordinator.crt")

    @classmethod
    def create(cls, folder: Path) -> "Federation":
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} exists already. A federation needs a new folder.")
        signer, key = _new_key(folder / "authority.key"), _new_key(folder / "coordinator.key")
        authority = _signed("fedco", signer.public_key(), signer, None, None)
        own = _signed(COORDINATOR, key.public_key(), signer, authority, ExtendedKeyUsageOID.SERVER_AUTH)
        _write(folder / "coordinator.crt", own.public_bytes(PEM) + authority.public_bytes(PEM))
        (folder / "sites").mkdir()
        return cls(folder)

    def admit(self, request: Path, out: Path | None = None) -> tuple[Path, str]:
        """Sign a site's request. Returns the file of its certificate, and its name."""
        asked = _read(request, x509.load_pem_x509_csr, "a request from `fedco federation request`")
        name, key = _checked(_common_name(asked)), asked.public_key()
        if not (asked.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey)):
            raise UserError(f"{request} is not a request from `fedco federation request`.")
        if name.lower() in map(str.lower, members := self.members()):
            raise UserError(f"{name} is admitted already. To replace its key, revoke it first.")
        if len(members) >= MAX_SITES:
            raise UserError(f"A federation has at most {MAX_SITES} sites.")
        signer, authority = _private(self.folder / "authority.key"), self.credentials.authority
        made = _signed(f"{name}~{os.urandom(8).hex()}", key, signer, authority, ExtendedKeyUsageOID.CLIENT_AUTH)
        out = out or request.with_name(f"{name}.crt")
        for path in out, self.folder / "sites" / f"{name}.crt":
            _write(path, made.public_bytes(PEM) + authority.public_bytes(PEM))
        return out, name

    def revoke(self, name: str) -> None:
        if name not in (members := self.members()):
            raise UserError(unknown("site", name, members))
        (self.folder / "sites" / f"{name}.crt").unlink()

    def members(self) -> list[str]:
        return sorted(file.stem for file in (self.folder / "sites").glob("*.crt"))

    def certificate(self, name: str) -> x509.Certificate:
        return _read(self.folder / "sites" / f"{name}.crt", x509.load_pem_x509_certificate, "a certificate")

    def member(self, identity: str) -> str | None:
        """The site with this common name, if it is admitted at this moment."""
        with suppress(UserError):
            if _common_name(self.certificate(name := _checked(identity.partition("~")[0]))) == identity:
                return name
        return None


class Peers:
    """The sites of a secure sum, by their certificates. `own` is this party's."""

    def __init__(self, own: Credentials, certificates: Mapping[str, str]) -> None:
        """Raises ValueError unless the federation has signed each of them for its name."""
        self.name, self._key = own.name, _private(own.key)
        self.certificates = {name: x509.load_pem_x509_certificate(text.encode()) for name, text in certificates.items()}
        for name, certificate in self.certificates.items():
            with suppress(InvalidSignature, TypeError):
                certificate.verify_directly_issued_by(own.authority)
                if _common_name(certificate).rpartition("~")[0] == name:
                    continue
            raise ValueError(name)

    def __len__(self) -> int:
        return len(self.certificates)

    def sign(self, statement: bytes) -> bytes:
        return self._key.sign(statement, ec.ECDSA(hashes.SHA256()))

    def signed(self, name: str, statement: bytes, signature: bytes) -> bool:
        with suppress(InvalidSignature, KeyError):
            if isinstance(key := self.certificates[name].public_key(), ec.EllipticCurvePublicKey):
                key.verify(signature, statement, ec.ECDSA(hashes.SHA256()))
                return True
        return False


def request(name: str, folder: Path) -> tuple[Path, x509.CertificateSigningRequest]:
    """At a site: make its key, which stays there, and the request that goes to the coordinator."""
    path = folder / f"{_checked(name)}.csr"
    _refuse_existing(path)
    key = _new_key(path.with_suffix(".key"))
    made = x509.CertificateSigningRequestBuilder().subject_name(_subject(name)).sign(key, hashes.SHA256())
    _write(path, made.public_bytes(PEM))
    return path, made


def fingerprint(holder: x509.Certificate | x509.CertificateSigningRequest) -> str:
    """Of its public key, for two people to compare by telephone."""
    key = holder.public_key().public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(key).digest()[:16].hex("-", 2)


def _signed(
    name: str,
    key: ec.EllipticCurvePublicKey,
    signer: ec.EllipticCurvePrivateKey,
    issuer: x509.Certificate | None,
    purpose: x509.ObjectIdentifier | None,
) -> x509.Certificate:
    """Each has one purpose, so that no site can stand in for the coordinator. The authority has no issuer."""
    now, signs = datetime.now(UTC), issuer is None
    usage = x509.KeyUsage(not signs, False, False, False, False, signs, False, False, False)  # to sign, or to certify
    builder = (
        x509.CertificateBuilder(issuer.subject if issuer else _subject(name), _subject(name), key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(issuer.not_valid_after_utc if issuer else now + timedelta(days=365 * YEARS))
        .add_extension(x509.BasicConstraints(signs, 0 if signs else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    if purpose:
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
    return builder.sign(signer, hashes.SHA256())


def _new_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    _write(path, key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()), 0o600)
    return key


def _private(path: Path) -> ec.EllipticCurvePrivateKey:
    key = _read(path, lambda content: serialization.load_pem_private_key(content, None), "a key that fedco made")
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise UserError(f"{path} is not a key that fedco made.")
    return key


def _checked(name: str) -> str:
    if not re.fullmatch(SITE_NAME, name) or name.lower() == COORDINATOR:
        raise UserError(f"A site cannot be called {name!r}. Use up to 40 letters from A to Z, digits, - and _.")
    return name


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _common_name(holder: x509.Certificate | x509.CertificateSigningRequest) -> str:
    return "".join(str(name.value) for name in holder.subject.get_attributes_for_oid(NameOID.COMMON_NAME))


def _read[T](path: Path, parse: Callable[[bytes], T], what: str) -> T:
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_FILE))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError):
        raise UserError(f"{path} is not {what}, or was changed on its way.") from None


def _refuse_existing(path: Path) -> None:
    if path.exists():
        raise UserError(f"{path} exists already, and is not overwritten. Move it away, or give another --out.")


def _write(path: Path, content: bytes, mode: int = 0o644) -> None:
    _refuse_existing(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
