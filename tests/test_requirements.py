"""docs/requirements.md must lead to code and tests that exist."""

import importlib
import operator
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_requirement_names_code_and_tests_that_exist():
    text = (ROOT / "docs/requirements.md").read_text()
    rows = re.findall(r"(?m)^\| MG1-(\d+) .*? \| (.*?) \| (.*?) \|$", text)
    assert [int(number) for number, _, _ in rows] == list(range(1, 18))
    for _, code, tests in rows:
        for name in re.findall("`(.*?)`", code):
            if name.endswith((".py", "/")):
                assert (ROOT / "ecl_sidecar" / name).exists(), name
                module = "ecl_sidecar." + name.removesuffix(".py").strip("/").replace("/", ".")
            else:
                operator.attrgetter(name)(importlib.import_module(module))
        for name in re.findall("`(.*?)`", tests):
            assert (ROOT / "tests" / name).exists(), name
