"""Signing keys, the trust policy and the encrypted store of secrets."""
