"""Recognises files that usually hold credentials. They are left out even where git tracks them."""

import fnmatch
import re
from pathlib import Path

_FOLDERS = {".ssh", ".aws", ".azure", ".docker", ".gnupg", ".kaggle", ".kube"}
_NAMES = (
    *(".env", ".env[-._]*", "*.env", ".envrc"),
    *("*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.p8", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"),
    *("*.kubeconfig", "*.tfstate", "*.tfstate.backup"),
    *("kubeconfig", ".netrc", ".pypirc", ".npmrc", ".git-credentials", ".dockercfg", ".pgpass", ".s3cfg", ".boto"),
    *("token", "credentials", "client_secret*.json", "kaggle.json"),
    *(f"{stem}.{kind}" for stem in ("secret", "secrets", "credentials") for kind in ("json", "toml", "yaml", "yml")),
)
_FILES = re.compile("|".join(map(fnmatch.translate, _NAMES)), re.IGNORECASE)
_TEMPLATES = re.compile(r"\.env[-._](example|sample|template)")
# A service account's JSON has a key too, and a kubeconfig has one in base64, or a token.
_KEY_SUFFIXES = ("", ".pem", ".json", ".yaml", ".yml", ".txt", ".conf", ".config", ".asc", ".bak", ".old", ".orig")
_KEY = re.compile(rb"PRIVATE KEY( BLOCK)?-----|client-key-data|current-context")
_LARGEST_KEY = 64 * 1024


def is_secret(path: Path, is_folder: bool) -> bool:
    if is_folder:
        return path.name in _FOLDERS
    return bool(_FILES.match(path.name) and not _TEMPLATES.fullmatch(path.name)) or _holds_a_key(path)


def _holds_a_key(path: Path) -> bool:
    may_be_one = path.suffix in _KEY_SUFFIXES and path.is_file() and path.stat().st_size <= _LARGEST_KEY
    return may_be_one and bool(_KEY.search(path.read_bytes()))
