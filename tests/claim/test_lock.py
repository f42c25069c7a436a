"""A lock that a release signed keeps its stored form."""

import tarfile
from pathlib import Path

import msgspec
import orjson
import pytest

from ecl_sidecar.claim.lock import Lock
from ecl_sidecar.ecl.models import decode_text

RELEASED = Path(__file__).parents[1] / "fixtures/released"


@pytest.mark.parametrize("name", ["v1/same-account.tar.gz", "v1/separate-accounts.tar.gz"])
def test_the_digested_parts_of_a_released_lock_encode_as_they_were_stored(name):
    """The evidence, the register and timed approvals hold digests of these parts.

    So a member that is added to one of them, such as `Launch` or `Tool`, must default to `UNSET`.
    """
    with tarfile.open(RELEASED / name) as tar:
        (member,) = (each for each in tar if each.name.endswith("claim.lock"))
        stored = orjson.loads(tar.extractfile(member).read())["lock"]
    written = msgspec.to_builtins(msgspec.convert(stored, Lock, dec_hook=decode_text))
    for part in ("servers", "services", "register"):
        assert orjson.dumps(written[part]) == orjson.dumps(stored[part])
