"""Whether the TypeScript SDKs and Node servers are at hand. `scripts.support.sdks` runs them."""

import pytest

from scripts.support.sdks import MODULES, NODE

needs_node = pytest.mark.skipif(
    not (NODE and MODULES.is_dir()), reason="needs Node, and `scripts/environment node`"
)
