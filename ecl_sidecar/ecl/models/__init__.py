"""The structure of the standard's objects.

The classes here only check values, which stay plain dicts everywhere else. A member whose default
is `ABSENT` may be left out, but may not be null.
"""

from ecl_sidecar.ecl.models.common import check, is_uri

__all__ = ["check", "is_uri"]
