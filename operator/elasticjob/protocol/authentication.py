"""Lets a job's processes prove to each other that they have the job's Secret.

The key is derived from the private key of the job's client certificate, which every worker pod mounts and which never
leaves it. Outside a job there is no Secret. The key is then one that anybody can work out, and it proves nothing.
"""

import functools
import hashlib
import hmac
import os
from pathlib import Path

TLS_PATH = "/var/run/elasticjob/tls"  # where a worker pod mounts the Secret
TAG_BYTES = hashlib.sha256().digest_size


def job_key(purpose: str) -> bytes:
    """Returns the job's key for that purpose. A tag that was made for one purpose is worthless for another."""
    return _derive(os.environ.get("ELASTICJOB_TLS"), purpose)


def tag(key: bytes, *parts: bytes | bytearray) -> bytes:
    """Returns the HMAC of these parts. Their lengths are included, so that no other parts give the same one."""
    digest = hmac.new(key, digestmod="sha256")
    for part in parts:
        digest.update(len(part).to_bytes(8, "big"))
        digest.update(part)
    return digest.digest()


def is_authentic(given: bytes | bytearray, key: bytes, *parts: bytes | bytearray) -> bool:
    """Whether `given` is the tag of these parts."""
    return hmac.compare_digest(given, tag(key, *parts))


@functools.cache
def _derive(folder: str | None, purpose: str) -> bytes:
    """Derives a key from client.key in `folder`, which the agent sets.

    Under Torchrun it uses the default mount path.
    """
    file = Path(folder or TLS_PATH, "client.key")
    return tag(file.read_bytes() if folder or file.exists() else b"", purpose.encode())
