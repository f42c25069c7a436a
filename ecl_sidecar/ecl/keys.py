"""Signature verification for the two suites: Ed25519 and ECDSA P-256."""

import binascii
from collections.abc import Callable
from functools import partial

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from ecl_sidecar.ecl.signing import ED25519, SHORT_MESSAGE, sodium

P256 = "ecl.sig.ecdsa-p256-sha256.v1"

Verifier = Callable[[bytes, bytes], None]
"""Takes a signature and a message. Raises InvalidSignature, or ValueError for a bad encoding."""

_FIELD = 2**255 - 19
_EDWARDS_D = -121665 * pow(121666, -1, _FIELD)
_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


def is_canonical_base64(text: str, decoded: bytes) -> bool:
    """For valid padded base64, in which only the unused bits of the last group can vary."""
    last_group = decoded[-(len(decoded) % 3 or 3) :]
    return binascii.b2a_base64(last_group, newline=False).decode() == text[-4:]


def decode_base64(text: str) -> bytes:
    """Raises ValueError unless the text is the one encoding of its bytes."""
    decoded = binascii.a2b_base64(text, strict_mode=True)
    if not is_canonical_base64(text, decoded):
        raise ValueError("not canonical base64")
    return decoded


def verifier(suite: str, public_key: bytes) -> Verifier:
    """Raises ValueError for a suite or a key that TP1-003 does not allow."""
    if suite == ED25519:
        return _ed25519_verifier(public_key)
    if suite == P256:
        return _p256_verifier(public_key)
    raise ValueError(f"the suite {suite} is not supported")


def _ed25519_verifier(public_key: bytes) -> Verifier:
    """Both libraries check S < L and the cofactorless equation (TP1-008).

    libsodium takes a third less time, but also refuses an R of small order, so OpenSSL decides
    whatever it does not accept.
    """
    key = Ed25519PublicKey.from_public_bytes(public_key)
    _check_edwards_point(public_key)

    def verify(signature: bytes, message: bytes) -> None:
        is_short = len(signature) == 64 and len(message) <= SHORT_MESSAGE
        if not (is_short and _sodium_accepts(signature + message, public_key)):
            key.verify(signature, message)

    return verify


def _sodium_accepts(signed: bytes, public_key: bytes) -> bool:
    try:
        sodium().crypto_sign_open(signed, public_key)
    except Exception:
        return False
    return True


def _check_edwards_point(encoded: bytes) -> None:
    """OpenSSL takes any 32 bytes, and anyone can sign for a point of small order."""
    y = int.from_bytes(encoded, "little") % 2**255
    x_squared = (y * y - 1) * pow(_EDWARDS_D * y * y + 1, -1, _FIELD) % _FIELD
    if y >= _FIELD or pow(x_squared, _FIELD // 2, _FIELD) > 1:
        raise ValueError("not a canonical point of the curve")
    # Points of order 1 and 2 have x = 0, of order 4 have y = 0, and of order 8 have x² = -y².
    if x_squared * y * (x_squared + y * y) % _FIELD == 0:
        raise ValueError("a point of small order")


def _p256_verifier(public_key: bytes) -> Verifier:
    # Imported here, since most policies hold no such key and every command pays for an import.
    from cryptography.hazmat.primitives.asymmetric import ec, utils
    from cryptography.hazmat.primitives.hashes import SHA256

    if len(public_key) != 65 or public_key[0] != 4:
        raise ValueError("not an uncompressed P-256 point")
    key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), public_key)
    check = partial(key.verify, signature_algorithm=ec.ECDSA(SHA256()))

    def verify(signature: bytes, message: bytes) -> None:
        r, s = utils.decode_dss_signature(signature)
        if s > _P256_ORDER // 2 or utils.encode_dss_signature(r, s) != signature:
            raise ValueError("not minimal DER with a low S")  # IE1-017
        check(signature, message)

    return verify
