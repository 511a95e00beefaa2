"""Uses a round's `TCPStore` without trusting it, because anybody who can reach one can read and write all of it.

The ranks publish gloo's addresses and NCCL's unique id there, so whoever could change those would be sent the weights.
A stranger can still delete or damage a value. That ends the round with an error, as a broken connection would.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from elasticjob.protocol import authentication
from elasticjob.protocol.authentication import TAG_BYTES
from elasticjob.protocol.environment import ROUND_VARIABLE

_LENGTH_BYTES, _NONCE_BYTES = 4, 16
_SET, _ADD = b"=", b"+"  # the first byte of a record's plaintext

_kept: list[dist.Store] = []


def scope(env: Mapping[str, str], preparation: int = 0) -> str:
    """Returns a name for the round or preparation, so that values replayed from an earlier one are not valid in it."""
    return f"preparation-{preparation}" if preparation else f"round-{env.get(ROUND_VARIABLE, '')}"


def connect(env: Mapping[str, str], purpose: str, timeout: timedelta, preparation: int = 0) -> dist.Store:
    """Opens a new connection to the store of the round with these variables. Each purpose has keys of its own."""
    os.environ.setdefault("GLOO_ENABLE_STORE_V2_API", "1")  # without which gloo never asks for `has_extended_api`
    store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timeout)
    return AuthenticatedStore(store, f"{scope(env, preparation)}/{purpose}")


def keep(store: dist.Store) -> None:
    """Keeps the default process group's store alive. torch holds only the C++ half of a store that is in Python."""
    _kept[:] = [store]


class AuthenticatedStore(dist.Store):
    """Wraps a store, hashing its keys and encrypting and authenticating its values with the job's key.

    A value is stored as a sequence (*row*) of records: one for the last `set`, and one for each `add` since. The
    store's own counters can't be used, because anybody could increment them.
    """

    timeout: timedelta  # the base class's

    def __init__(self, store: Any, namespace: str) -> None:
        super().__init__()
        self._store = store  # a TCPStore, some of whose methods torch's stubs lack
        self._name_key, self._cipher_key, self._tag_key = (
            authentication.tag(authentication.job_key(f"store {use}"), namespace.encode())
            for use in ("names", "encryption", "tags")
        )
        self.set_timeout(self._store.timeout)

    def set(self, key: str, value: str | bytes) -> None:
        self._store.set(self._name(key), self._seal(key, _SET + _bytes(value)))

    def get(self, key: str) -> bytes:
        return self._read([key], self.timeout)[0]

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return self._read(keys, self.timeout)

    def has_extended_api(self) -> bool:
        """Tells gloo that it may read all ranks' addresses with `multi_get`, and not with a request for each."""
        return True

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._read(keys, self.timeout if timeout is None else timeout)

    def check(self, keys: list[str]) -> bool:
        if is_there := self._store.check([self._name(key) for key in keys]):
            self.wait(keys)  # which authenticates them
        return bool(is_there)

    def add(self, key: str, value: int) -> int:
        if not value and self._store.check([self._name(key)]):  # a poll must not make the row longer
            return int(self.get(key))
        own = self._seal(key, _ADD + b"%d" % value)
        self._store.append(self._name(key), own)
        before, found, _ = self._store.get(self._name(key)).partition(own)
        return int(self._value(key, before + found if found else b""))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        name, expected = self._name(key), _bytes(expected_value)
        if expected and not self._store.check([name]):
            return expected  # as torch's stores answer
        own = self._seal(key, _SET + _bytes(desired_value))
        row = self._store.get(name) if expected else b""
        while (current := self._value(key, row) if row or expected else b"") == expected:
            seen, row = row, self._store.compare_set(name, row, own)
            if row in (own, seen):  # it is set, or has just been deleted
                return self._value(key, row)
        return current

    def delete_key(self, key: str) -> bool:
        return bool(self._store.delete_key(self._name(key)))

    def num_keys(self) -> int:
        return int(self._store.num_keys())

    def clone(self) -> dist.Store:
        """Returns this same store, which threads may share. Nothing would keep a new one alive."""
        return self

    deleteKey, getNumKeys = delete_key, num_keys  # the names by which torch's C++ calls these

    def _read(self, keys: list[str], timeout: timedelta) -> list[bytes]:
        self._store.set_timeout(timeout)
        rows = self._store.multi_get([self._name(key) for key in keys])
        return [self._value(key, row) for key, row in zip(keys, rows, strict=True)]

    def _name(self, key: str) -> str:
        return authentication.tag(self._name_key, key.encode()).hex()

    def _seal(self, key: str, plaintext: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        body = nonce + self._cipher(nonce, plaintext)
        return len(body).to_bytes(_LENGTH_BYTES, "big") + authentication.tag(self._tag_key, key.encode(), body) + body

    def _value(self, key: str, row: bytes) -> bytes:
        value = b""
        for record in self._open(key, row):
            value = record[1:] if record[:1] == _SET else b"%d" % (int(value or 0) + int(record[1:]))
        return value

    def _open(self, key: str, row: bytes) -> Iterator[bytes]:
        """Yields each record's plaintext. It raises at a record that is forged, or is a copy of an earlier one."""
        end, nonces = 0, set[bytes]()
        while end < len(row) or not nonces:  # an empty row is forged too
            tag_at, body_at = end + _LENGTH_BYTES, end + _LENGTH_BYTES + TAG_BYTES
            end = body_at + int.from_bytes(row[end:tag_at], "big")
            given, body = row[tag_at:body_at], row[body_at:end]
            nonce = body[:_NONCE_BYTES]
            if nonce in nonces or not authentication.is_authentic(given, self._tag_key, key.encode(), body):
                raise dist.DistStoreError(
                    f"Something that lacks the job's key has changed {key!r} in the round's store."
                )
            nonces.add(nonce)
            yield self._cipher(nonce, body[_NONCE_BYTES:])

    def _cipher(self, nonce: bytes, data: bytes) -> bytes:
        """Encrypts or decrypts, with SHAKE-256 as the key stream. The standard library has no other cipher."""
        stream = hashlib.shake_256(self._cipher_key + nonce).digest(len(data))
        return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
