"""Builds and reads the messages of etcd's JSON gateway.

A gRPC client would pin protobuf, and break in users' images. In these messages keys and values are base64, 64-bit
integers are strings, and a field with its default value is left out.
"""

import base64
import json
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

MAX_MESSAGE = 16 * 1024 * 1024


class EtcdError(OSError):
    """etcd refused a request, or ended a watch. Like a broken connection, it calls for starting over."""


@dataclass(frozen=True)
class Entry:
    """One key as a listing or a watch gives it."""

    key: str
    value: bytes | None  # None if it was deleted
    revision: int
    lease: int = 0


def select(key: str, and_below: bool = False) -> Message:
    """Builds the key range of a request: the key, and with `and_below` also the keys under it.

    A key that ends in a slash selects only those under it.
    """
    end = {"range_end": _text(f"{key.removesuffix('/')}0")} if and_below or key.endswith("/") else {}
    return {"key": _text(key), **end}


def put(key: str, value: bytes, lease: int = 0) -> Message:
    """Builds a write for a transaction. With a lease, the key is deleted when the lease ends."""
    return {"request_put": {"key": _text(key), "value": _text(value), "lease": str(lease)}}


def get(key: str) -> Message:
    """Builds a read for a transaction."""
    return {"request_range": select(key)}


def delete(key: str) -> Message:
    """Builds a deletion for a transaction."""
    return {"request_delete_range": select(key)}


def unchanged_since(key: str, revision: int) -> Message:
    """Builds a transaction's condition that the key was last written at that revision. With 0, it must not exist."""
    return {"key": _text(key), "target": "MOD", "result": "EQUAL", "mod_revision": str(revision)}


def watch_after(key: str, listing: Message, and_below: bool = False) -> Message:
    """Builds a request to watch from just after that listing.

    Even an empty one has a revision, so no write is missed.
    """
    start = {"start_revision": str(int(listing["header"]["revision"]) + 1)}
    return {"create_request": select(key, and_below) | start}


def parse(data: bytes) -> Message:
    """Reads an answer, or one line of a stream. Raises `EtcdError` if it is a refusal."""
    try:
        message: Message = json.loads(data)
    except ValueError:
        raise EtcdError(f"the answer was cut short or is not JSON: {data[:100]!r}") from None
    result: Message = message.get("result", message)
    # Some builds of the gateway give a refusal only a code and a message.
    if "error" in message or "code" in message or result.get("canceled"):
        raise EtcdError(str(message.get("error") or message.get("message", "the watch was cancelled"))[:200])
    return result


def listed(listing: Message) -> list[Entry]:
    """Returns the entries of a listing."""
    return [_entry(item, deleted=False) for item in listing.get("kvs", [])]


def found(answer: Message) -> list[Entry]:
    """Returns the entries that a transaction's reads have found."""
    return [entry for response in answer.get("responses", []) for entry in listed(response["response_range"])]


def changed(message: Message) -> list[Entry]:
    """Returns the entries in one message of a watch."""
    return [_entry(event["kv"], event.get("type") == "DELETE") for event in message.get("events", [])]


def _entry(item: Message, deleted: bool) -> Entry:
    key = base64.b64decode(item["key"]).decode(errors="replace")
    value = None if deleted else base64.b64decode(item.get("value", ""))
    return Entry(key, value, int(item["mod_revision"]), int(item.get("lease", 0)))


def _text(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()
