"""The manual keeps to the product."""

import pkgutil
import re
import shlex
import typing

import click
import msgspec
import pytest

from ecl_sidecar.claim import model
from ecl_sidecar.claim.parser import parse_claim
from ecl_sidecar.cli.main import commands
from harness.machine import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in fenced if language in languages]


def parse(command, words, parent=None):
    """Reads a command line as click would, and runs nothing."""
    context = click.Context(command, parent)
    _, rest, _ = command.make_parser(context).parse_args(words)
    if isinstance(command, click.Group) and rest:
        inner = command.get_command(context, rest[0])
        assert inner, f"there is no command {rest[0]}"
        parse(inner, rest[1:], context)
    else:
        assert not rest, f"{command.name} does not take {rest}"


@pages
def test_documented_commands_are_accepted(page):
    typed = "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    typed += re.findall(r"^\$ (.*)", "\n".join(blocks(page, "console")), re.MULTILINE)
    typed += re.findall(r"`(sudo ecl-sidecar [^`]+)`", page.read_text())
    for line in typed:
        if found := re.search(r"(?:^|[ /])ecl-sidecar (.*?)(?: [|<>&]|$)", line):
            parse(commands, shlex.split(found[1], comments=True))


@pages
def test_documented_claims_are_valid(page):
    for text in blocks(page, "toml"):
        if "mcp_servers" not in text:  # that is an agent's config
            parse_claim(text, page.name)


@pages
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles
            ]


def test_the_reference_has_every_key_of_the_claim():
    def keys(kind):
        if isinstance(kind, type) and issubclass(kind, model.Table):
            for field in msgspec.structs.fields(kind):
                yield field.name
                yield from keys(field.type)
        for inner in typing.get_args(kind):
            yield from keys(inner)

    reference = (CHECKOUT / "docs/claim.md").read_text()
    assert [key for key in keys(model.Claim) if not re.search(rf"[`.]{key}[`.]", reference)] == []


def test_each_requirement_names_code_and_tests_that_exist():
    table = (CHECKOUT / "docs/requirements.md").read_text()
    rows = re.findall(r"^\| (MG1-\d+) [^|]*\|([^|]*)\|([^|]*)\|", table, re.MULTILINE)
    assert [row[0] for row in rows] == [f"MG1-{number:03}" for number in range(1, 18)]
    for requirement, *cells in rows:
        for folder, cell in zip(("ecl_sidecar", "tests"), cells, strict=True):
            names = re.findall(r"`(.*?)`", cell)
            assert names, requirement
            if folder == "ecl_sidecar":  # each file is followed by what to read in it
                assert not re.search(r"(\.py|/)`(?!: `)", cell), requirement
            for name in names:
                if name.endswith((".py", "/")):
                    path = name
                    assert (CHECKOUT / folder / path).exists()
                else:  # something that the file before it defines
                    module = path.removesuffix(".py").replace("/", ".")
                    pkgutil.resolve_name(f"{folder}.{module}:{name}")
