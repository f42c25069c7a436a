"""The folder of test data that lies beside the checkout."""

from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

needs_shared = pytest.mark.skipif(
    not (SHARED / "ecl-1").is_dir(), reason="../shared/ecl-1 is not beside the checkout"
)
