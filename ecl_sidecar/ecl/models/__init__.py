"""The standard's objects, as the types that the rest of the code passes around.

`parse_as` checks received JSON and returns a model. What we build ourselves is not parsed again.
A `Maybe` member is `UNSET`, which is falsy, when it is left out. It is never null.
"""

from ecl_sidecar.ecl.models.common import decode_text, is_uri, parse_as, to_json

__all__ = ["decode_text", "is_uri", "parse_as", "to_json"]
