"""The form of every encrypted file: a label that names its format, a nonce, then AES-GCM."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12


def seal(key: bytes, label: bytes, plain: bytes, owner: bytes = b"") -> bytes:
    """`owner` is authenticated and not stored, so the file cannot be moved to another."""
    nonce = os.urandom(_NONCE_BYTES)
    return label + nonce + AESGCM(key).encrypt(nonce, plain, label + owner)


def unseal(key: bytes, label: bytes, stored: bytes, owner: bytes = b"") -> bytes:
    """Raises ValueError."""
    body = stored.removeprefix(label)
    try:
        return AESGCM(key).decrypt(body[:_NONCE_BYTES], body[_NONCE_BYTES:], label + owner)
    except InvalidTag:
        raise ValueError("it is damaged, or was sealed otherwise") from None
