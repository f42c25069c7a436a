"""Whether the TypeScript SDKs and Node servers are at hand. `harness.sdks` runs them."""

import pytest

from harness.sdks import MODULES, NODE

needs_node = pytest.mark.skipif(
    not (NODE and MODULES.is_dir()), reason="needs Node, and `scripts/environment node`"
)
