"""Verifying a signed evidence bundle offline (EBMP-2 section 11)."""

from ecl_sidecar.ecl.bundle.verifier import verify_bundle, verify_envelope

__all__ = ["verify_bundle", "verify_envelope"]
