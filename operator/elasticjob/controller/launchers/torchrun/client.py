"""Reads and edits torchrun's state through etcd's v2 API, with blocking calls. Only this module uses python-etcd."""

import io
import json
import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import etcd
import urllib3

from elasticjob.controller.launchers.torchrun import codec
from elasticjob.controller.launchers.torchrun.state import State, apply
from elasticjob.controller.planning.decision import Edit
from elasticjob.controller.planning.view import UnreachableError, UnreadableError

_TIMEOUT = 2
_KEY_NOT_FOUND = 100
_STATE_TTL = 7200  # as PyTorch writes it
_STORE_DIRECTORY = "/torch/elastic/store"
_EDIT_ATTEMPTS = 20  # every heartbeat rewrites the state, so a swap often loses

# The answer to a write holds the old value and the new.
MAX_RESPONSE = 2 * codec.MAX_BYTES + 4096


class _BoundedPool(urllib3.PoolManager):
    """A connection pool that rejects oversized responses, which python-etcd would read in full."""

    def urlopen(self, *args: Any, **kwargs: Any) -> urllib3.HTTPResponse:
        response = super().urlopen(*args, **kwargs)
        body = response.read(MAX_RESPONSE + 1)
        if len(body) > MAX_RESPONSE:
            response.close()
            raise UnreadableError(f"the state is larger than the limit of {codec.MAX_BYTES} bytes")
        return urllib3.HTTPResponse(io.BytesIO(body), response.headers, response.status)


class EtcdV2Client:
    """Reads and edits the state of one run, with python-etcd's errors translated."""

    def __init__(self, address: tuple[str, int], server_name: str, tls: ssl.SSLContext, run_id: str) -> None:
        # python-etcd logs each failed request as an error. The operator reports them in the job's status instead.
        logging.getLogger("etcd.client").setLevel(logging.CRITICAL)
        host, port = address
        self._etcd = etcd.Client(
            host=f"[{host}]" if ":" in host else host,
            port=port,
            protocol="https",
            read_timeout=_TIMEOUT,
            allow_redirect=False,
        )
        self._etcd.http = _BoundedPool(ssl_context=tls, server_hostname=server_name, retries=False)
        self.key = f"/torch/elastic/rendezvous/{run_id}"

    def prepare(self) -> None:
        """Creates the directory of PyTorch's `EtcdStore`, before any worker starts.

        Its `get` reads the directory, then watches from the index that the read returned. While the
        directory is missing there is no such index, and a write in between is lost or raises an error.
        """
        with _translated_errors(), suppress(etcd.EtcdNotFile, etcd.EtcdAlreadyExist):
            self._etcd.write(_STORE_DIRECTORY, None, dir=True, prevExist=False)

    def edit(self, edit: Edit) -> bool:
        """Applies the edit by compare-and-swap, and returns whether it changed anything."""
        for _ in range(_EDIT_ATTEMPTS):
            state, index = self.read()
            if state is None or not apply(edit, state):
                return False
            with _translated_errors(), suppress(etcd.EtcdCompareFailed):
                self._etcd.write(self.key, codec.encode(state), ttl=_STATE_TTL, prevIndex=index)
                return True
        raise UnreachableError("the state changed too often to be edited")

    def close(self) -> None:
        self._etcd.http.clear()

    def read(self) -> tuple[State | None, int]:
        """Returns the state, or None if there is none, and the etcd index of its last change."""
        with _translated_errors():
            try:
                result = self._etcd.read(self.key)
            except etcd.EtcdKeyNotFound:
                return None, 0
        return codec.decode(result.value or ""), result.modifiedIndex


def value_in(data: bytes) -> str | None:
    """Returns the value in etcd's response to a plain GET of a key, or None if the key is missing."""
    try:
        answer = json.loads(data)
    except ValueError:
        answer = {"message": repr(data[:100])}
    if "node" in answer:
        return str(answer["node"].get("value", ""))  # a directory has none
    if answer.get("errorCode") == _KEY_NOT_FOUND:
        return None
    raise UnreadableError(f"etcd answered: {answer.get('message')}")


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except etcd.EtcdConnectionFailed as error:
        raise UnreachableError.from_cause(error.cause) from error
    except etcd.EtcdException as error:
        raise UnreadableError(f"etcd answered: {str(error)[:200]}") from error
