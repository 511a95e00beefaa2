"""Issues one job's TLS certificates: a CA, etcd's, and a client certificate for the workers and the operator.

The CA's key is thrown away, so nothing else can ever be issued under it.
"""

import ssl
import tempfile
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

SERVER_FILES = ("ca.crt", "server.crt", "server.key")
CLIENT_FILES = ("ca.crt", "client.crt", "client.key")

_CLOCK_SKEW = timedelta(days=1)
_LIFETIME = timedelta(days=3650)  # they are deleted with the job, and must not expire while it runs

_SIGNS_CERTIFICATES = x509.KeyUsage(
    key_cert_sign=True,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


def issue(server_name: str, now: datetime) -> dict[str, str]:
    """Returns new certificates and keys, as PEM text by file name."""
    authority = ec.generate_private_key(ec.SECP256R1())

    def certify(name: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> str:
        builder = x509.CertificateBuilder(
            issuer_name=_name("ca"),
            subject_name=_name(name),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _CLOCK_SKEW,
            not_valid_after=now + _LIFETIME,
        )
        for extension in (
            x509.BasicConstraints(ca=key is authority, path_length=None),
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(authority, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()

    def leaf(name: str, *extensions: x509.ExtensionType) -> dict[str, str]:
        key = ec.generate_private_key(ec.SECP256R1())
        pem = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return {f"{name}.crt": certify(name, key, *extensions), f"{name}.key": pem.decode()}

    # etcd's JSON gateway dials etcd itself, as a client, with the server's certificate.
    both = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    return {
        "ca.crt": certify("ca", authority, _SIGNS_CERTIFICATES),
        **leaf("server", both, x509.SubjectAlternativeName([x509.DNSName(server_name)])),
        **leaf("client", x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])),
    }


def client_context(files: Mapping[str, str]) -> ssl.SSLContext:
    """Returns the TLS context for connecting to a job's etcd, given the files of its Secret."""
    authority, certificate, key = (files[name] for name in CLIENT_FILES)
    context = ssl.create_default_context(cadata=authority)
    with tempfile.TemporaryDirectory() as directory:  # ssl loads a key only from a file
        chain = Path(directory, "client.pem")
        chain.write_text(certificate + key)
        context.load_cert_chain(chain)
    return context


def _name(role: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"elasticjob-{role}")])
