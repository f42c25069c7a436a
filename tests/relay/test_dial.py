"""What `connect` advises when it cannot reach a gateway."""

import pytest

from ecl_sidecar.errors import Problem
from ecl_sidecar.paths import Layout
from ecl_sidecar.relay.dial import dial


@pytest.mark.parametrize(("name", "command"), [("git", "install"), ("git!", "status")])
def test_the_advice_is_for_the_gateway_that_was_named(tmp_path, name, command):
    with pytest.raises(Problem) as raised:
        dial(Layout.under(str(tmp_path)), name)
    assert f"ecl-sidecar --home {tmp_path} {command}`" in raised.value.fix
