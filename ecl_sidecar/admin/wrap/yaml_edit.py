"""YAML configs: reading them, and changing the members of one mapping in place.

A list under `mcpServers` is read as a mapping by each item's name, as other configs have it.
"""

import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import yaml

COMMENT = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'|(?<!\S)(#[^\r\n]*)""")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,17})")
_MAX_NODES = 1_000_000  # aliases can multiply a small file


def _compose(text: str) -> yaml.Node | None:
    try:
        node: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:  # its own text quotes the line, which may hold a secret
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}" if mark else "a character"
        raise ValueError(f"{place} cannot be read") from None
    return node


def _children(node: yaml.Node, name: str = "") -> dict[str, yaml.Node] | None:
    """The members of a mapping, or the items of a list of servers. `name` is the node's key."""
    found: dict[str, yaml.Node] = {}
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if key.value == "<<":
                found = (_children(value) or {}) | found
            else:
                found[str(key.value)] = value
    elif isinstance(node, yaml.SequenceNode) and name == "mcpServers":
        for number, item in enumerate(node.value, 1):
            members = _children(item) or {}
            label = members.get("name") or members.get("uses")
            key = str(label.value) if isinstance(label, yaml.ScalarNode) else str(number)
            found[f"{key}-{number}" if key in found else key] = item
    else:
        return None
    return found


def loads(text: str) -> Any:
    """A word such as `on` or `1.10` stays text, as it does for the clients."""
    count = itertools.count()

    def build(node: yaml.Node, name: str = "") -> Any:
        if next(count) > _MAX_NODES:
            raise ValueError("its aliases make it too large")
        if (children := _children(node, name)) is not None:
            return {key: build(value, key) for key, value in children.items()}
        if not isinstance(node, yaml.ScalarNode):
            return [build(each) for each in node.value]
        if not node.style and node.value in ("", "~"):
            return None
        is_json = not node.style and _JSON_SCALAR.fullmatch(node.value)
        return json.loads(node.value) if is_json else node.value

    return build(root) if (root := _compose(text)) else {}


def _end(text: str, node: yaml.Node) -> int:
    """Where a value's own text ends. The mark of a block lies after the comments that follow."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end(text, last[1] if isinstance(node, yaml.MappingNode) else last)
    return len(text[: node.end_mark.index].rstrip())


def edited(text: str, key: Sequence[str], drop: Collection[str], put: Mapping[str, Any]) -> str:
    """In the mapping at `key`, `put` takes the place of the members in `drop`."""
    node: Any = _compose(text)
    for parent, name in itertools.pairwise(("", *key)):
        node = (_children(node, parent) or {})[name]
    newline = "\r\n" if "\r\n" in text else "\n"
    cuts: list[tuple[int, int, str]] = []
    previous_end = 0
    for name, value in node.value:
        if (end := _end(text, value)) < name.end_mark.index:
            end = text.index("\n", name.end_mark.index)  # an alias has the marks of its anchor
        if name.value in drop and not cuts:
            gap = ", " if node.flow_style else newline + " " * name.start_mark.column
            written = (f"{n}: {json.dumps(v, ensure_ascii=False)}" for n, v in put.items())
            cuts.append((name.start_mark.index, end, gap.join(written)))
        elif name.value in drop:
            cuts.append((previous_end, end, ""))
        previous_end = end
    for start, end, replacement in reversed(cuts):
        text = text[:start] + replacement + text[end:]
    return text
