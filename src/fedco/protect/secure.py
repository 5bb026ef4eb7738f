"""A sum of which the coordinator learns nothing else (Bonawitz et al. 2017, with its check of consistency).

Each site adds to its vector a mask of its own, and one for every other site, which that site subtracts. It has dealt
out shares of both seeds. Of a site that sent its vector the others reveal the first, and of one that dropped out the
second, but never both. The ciphers, signatures and sharing are those of `cryptography` and PyCryptodome.
"""

import hashlib
import json
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedco.protect.combinations import LEAST_SITES

SEED = 16
"""Bytes, which is what Shamir takes."""
_CHUNK = 1 << 15
_NONCE = bytes(12)
"""Each key seals one box."""


class Breach(Exception):
    """A message that the protocol does not allow."""


class Keys(NamedTuple):
    """A site's public keys for one sum, signed with the key of its certificate."""

    channel: bytes
    mask: bytes
    signature: bytes


def threshold(sites: int) -> int:
    """The fewest of them that a sum must have, and whose shares open a seed."""
    return max(LEAST_SITES, sites // 2 + 1)


def keys_statement(session: bytes, name: str, channel: bytes, mask: bytes) -> bytes:
    return _statement("keys", session.hex(), name, channel.hex(), mask.hex())


def survivors_statement(session: bytes, roster: Mapping[str, Keys], survivors: Collection[str], layout: str) -> bytes:
    """With the `layout` of the vectors, or each site's numbers could be steered to a place of their own."""
    keys = sorted((name, own.mask.hex()) for name, own in roster.items())
    return _statement("survivors", session.hex(), keys, sorted(survivors), layout)


class Party:
    """One site's part in one sum. Its four steps come once each, in order."""

    def __init__(
        self, name: str, session: bytes, sign: Callable[[bytes], bytes], signed: Callable[[str, bytes, bytes], bool]
    ) -> None:
        """`signed(site, statement, signature)` checks against that site's certificate."""
        self._name, self._session, self._sign, self._signed = name, session, sign, signed
        self._channel, self._steps = X25519PrivateKey.generate(), iter(("share", "mask", "confirm", "reveal"))
        self._own_seed, self._pair_seed = secrets.token_bytes(SEED), secrets.token_bytes(SEED)
        public = [key.public_key().public_bytes_raw() for key in (self._channel, _mask_key(self._pair_seed))]
        self.keys = Keys(*public, signature=sign(keys_statement(session, name, *public)))  # type: ignore[misc]

    def share(self, roster: Mapping[str, Keys]) -> dict[str, bytes]:
        """For each site, a box that it alone can open."""
        self._begin("share", roster, roster.keys(), len(roster))
        for name, keys in roster.items():
            if not self._signed(name, keys_statement(self._session, name, keys.channel, keys.mask), keys.signature):
                raise Breach(f"The keys of {name[:40]} are not signed by its certificate")
        if roster[self._name] != self.keys:
            raise Breach("This site's keys are not its own")
        self._roster, count = dict(roster), len(roster)
        own, pair = (Shamir.split(threshold(count), count, seed) for seed in (self._own_seed, self._pair_seed))
        shares = {name: first + second for name, (_, first), (_, second) in zip(sorted(roster), own, pair, strict=True)}
        return {name: self._cipher(self._name, name).encrypt(_NONCE, shares[name], None) for name in roster}

    def mask(self, boxes: Mapping[str, bytes], vector: np.ndarray, layout: str) -> np.ndarray:
        """`boxes` are those for this site, by sender. `vector` is uint64, and is masked in place."""
        self._begin("mask", boxes, self._roster, len(self._roster))
        self._layout = layout
        try:
            self._shares = {n: self._cipher(n, self._name).decrypt(_NONCE, box, None) for n, box in boxes.items()}
        except InvalidTag:
            raise Breach("A box was changed on its way") from None
        _add_mask(vector, _derived(self._own_seed, "own"), True)
        others = {name: self._roster[name] for name in boxes if name != self._name}
        _add_pairs(vector, self._name, self._pair_seed, others)
        return vector

    def confirm(self, survivors: Collection[str]) -> bytes:
        self._begin("confirm", {*survivors}, self._shares, len(self._roster))
        self._survivors = {*survivors}
        self._statement = survivors_statement(self._session, self._roster, self._survivors, self._layout)
        return self._sign(self._statement)

    def reveal(self, confirmations: Mapping[str, bytes]) -> dict[str, bytes]:
        """Only once most sites have signed the same survivors, so that no site is called gone to some alone."""
        self._begin("reveal", confirmations, self._survivors, len(self._roster))
        if not all(self._signed(name, self._statement, signature) for name, signature in confirmations.items()):
            raise Breach("The sites were not told of the same survivors and shapes")
        return {name: both[:SEED] if name in self._survivors else both[SEED:] for name, both in self._shares.items()}

    def _begin(self, step: str, sites: Collection[str], earlier: Collection[str], roster: int) -> None:
        steps, self._steps = self._steps, iter(())  # a step that fails ends the sum
        if next(steps, None) != step or self._name not in sites or not {*sites} <= {*earlier}:
            raise Breach(f"The step {step} is out of turn, or has other sites than the one before")
        if len(sites) < threshold(roster):
            raise Breach(f"{len(sites)} sites are too few to hide one")
        self._steps = steps

    def _cipher(self, sender: str, receiver: str) -> AESGCM:
        other = self._roster[receiver if sender == self._name else sender]
        return AESGCM(_derived(_agreed(self._channel, other.channel), f"box from {sender} to {receiver}"))


def unmask(
    total: np.ndarray,
    roster: Mapping[str, Keys],
    survivors: Collection[str],
    revealed: Mapping[str, Mapping[str, bytes]],
) -> np.ndarray:
    """Turn the sum of the survivors' masked vectors into that of their vectors, in place."""
    places, holders = (
        {name: place for place, name in enumerate(sorted(roster), 1)},
        [*revealed][: threshold(len(roster))],
    )
    for name in revealed[holders[0]]:
        seed = Shamir.combine([(places[holder], revealed[holder][name]) for holder in holders])
        if name in survivors:
            _add_mask(total, _derived(seed, "own"), False)
        else:  # what it would have added cancels what the others have
            _add_pairs(total, name, seed, {other: roster[other] for other in survivors})
    return total


def _add_pairs(vector: np.ndarray, name: str, seed: bytes, others: Mapping[str, Keys]) -> None:
    key = _mask_key(seed)
    for other, keys in others.items():
        _add_mask(vector, _derived(_agreed(key, keys.mask), "pair"), name < other)


def _add_mask(vector: np.ndarray, key: bytes, plus: bool) -> None:
    """Modulo 2⁶⁴, with AES in counter mode for the mask."""
    stream, zeros = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), memoryview(bytes(8 * _CHUNK))
    for start in range(0, len(vector), _CHUNK):
        piece = vector[start : start + _CHUNK]
        (np.add if plus else np.subtract)(piece, np.frombuffer(stream.update(zeros[: piece.nbytes]), "<u8"), out=piece)


def _agreed(key: X25519PrivateKey, public: bytes) -> bytes:
    try:
        return key.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise Breach("A site's key is no key") from None


def _mask_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derived(seed, "mask key"))


def _derived(secret: bytes, purpose: str) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, f"fedco {purpose}".encode()).derive(secret)


def _statement(*parts: object) -> bytes:
    return b"fedco secure sum " + hashlib.sha256(json.dumps(parts).encode()).digest()
