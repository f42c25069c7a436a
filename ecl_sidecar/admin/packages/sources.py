"""Where a locked copy comes from: reading what the claim asks for, without fetching anything."""

import re
import shlex
from typing import NamedTuple

from ecl_sidecar.admin.packages.registries import USER_IN_URL
from ecl_sidecar.claim.model import Server
from ecl_sidecar.credentials import has_credential_syntax
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

_SPECS = {
    "npm": r"((?:@\w[\w.~-]*/)?\w[\w.~-]*)(?:@[\w .+*^~<>=|-]+)?",
    "pypi": r"(\w[\w.-]*) *(?:\[[\w., -]*\])? *(?:[<>=!~][\w .,+*<>=!~-]+|@[\w.+!-]+)?",
}
_URL = r"(?:https://[\w.-]+|http://(?:127\.0\.0\.1|localhost))(?::\d+)?(?:/[\w.~/@%+=#&:-]*)?"
_GIT = {
    "npm": rf"git\+{_URL}|(?:github:|gitlab:|bitbucket:)?\w[\w.-]*/[\w.-]+(?:#[\w./-]+)?",
    "pypi": rf"(?:\w[\w.-]* *(?:\[[\w., -]*\])? *@ *)?git\+{_URL}",
}
_ARCHIVES = (".tgz", ".tar", ".tar.gz", ".whl", ".zip")
_EXAMPLES = {"npm": "@scope/name or name@1.2.3", "pypi": "name or name==1.2.3"}


class Source(NamedTuple):
    """A package of npm or PyPI, or a git repository that holds one."""

    kind: str
    spec: str
    name: str
    """Empty for a repository, whose package is known only once it is installed."""
    others: tuple[str, ...]
    python: str
    registries: tuple[str, ...]
    extra_registries: tuple[str, ...]

    def __str__(self) -> str:
        """All that decides what is installed. A copy is kept while this stays the same."""
        options = {
            "--with": self.others,
            "--python": filter(None, [self.python]),
            "--registry": self.registries,
            "--extra-registry": self.extra_registries,
        }
        words = (f"{name} {shlex.quote(e)}" for name, values in options.items() for e in values)
        return " ".join((f"{self.kind}:{self.spec}", *words))

    def uses_git(self) -> bool:
        return not all(_name_in(self.kind, each) for each in (self.spec, *self.others))


def source_of(server: Server) -> Source:
    kind, spec = ("npm", server.npm.strip()) if server.npm else ("pypi", str(server.pypi).strip())
    others = tuple(each.strip() for each in server.with_packages or ())
    name, *_ = [_name_in(kind, each) for each in (spec, *others)]
    main, extra = (server.registry,) if server.registry else (), server.extra_registries or ()
    for url in (*main, *extra):
        if not re.fullmatch(_URL, url, re.ASCII) or has_credential_syntax(url):
            raise Problem(
                "A registry must be an https URL with no credential in it.",
                "Put its password in root's .npmrc or .netrc.",
            )
    return Source(
        kind, spec, name, others, server.python or "", main, server.extra_registries or ()
    )


def _name_in(kind: str, spec: str) -> str:
    if not spec.endswith(_ARCHIVES):
        if named := re.fullmatch(_SPECS[kind], spec, re.ASCII):
            return named[1]
        if re.fullmatch(_GIT[kind], spec, re.ASCII):
            return ""
    raise Problem(
        f"{brief(USER_IN_URL.sub('…@', spec))} does not name a package or a public repository.",
        f"Write {_EXAMPLES[kind]}, or git+https://HOST/PATH."
        " For code from elsewhere, install it and give `--copy -- COMMAND`.",
    )
