"""The note that tells the agent when a file that a server says it saved is not at that path.

A server has its own working folder and `/tmp`, so only a file in a shared folder reaches the user.
The server's text is never changed: the note is one more block after it.
"""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from urllib.parse import unquote

from ecl_sidecar.claim.launch import Launch, split_share
from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.text import brief
from ecl_sidecar.wire import rpc

# A tool that returns a file or a page may quote any of these phrases. So they count only for a
# tool that makes files, or for a path that the call itself gave.
_MAKES_FILES = re.compile(
    r"(?i)^(?!(read|get|list|search|fetch)[_-](?!.*screenshot))"
    r".*(screenshot|snapshot|pdf|trace|screencast|video|download|export|save|render|browser_)"
)
_SAVED = re.compile(
    r"(?im)^- \[[^\]\n]{1,200}\]\((?P<link>[^\n)]{1,500})\)$"
    r"|\b(?:saved|wrote|written|exported|downloaded)\b[^\n]{0,80}?\b(?:to|as|at|in):? +"
    r"(?:[\"'`](?P<quoted>[^\n\"'`]{1,500})[\"'`]|(?P<bare>[^\s\"'`]{1,500}))"
)
_FILE_NAME = re.compile(r"(?!\w+:|#)(/.+|.*\w\.[A-Za-z]\w{0,14})")
_FULL_PATH = re.compile(r"(?:(?<=file://)|(?<![\w/.:~-]))/[^\s\"'`<>()\\]{1,500}\.[A-Za-z]\w{0,14}")
_PATH_MEMBER = re.compile(r"(?i)path|file|out|dest|target|dir|folder|save|location")
_READS = re.compile(r"(?i)(^|[_.-])(read|get|list|search|find|fetch|query|show|diff|log|grep|view)")
_SCRATCH = ("/tmp", "/var/tmp", "/dev/shm")
_SCANNED_CHARACTERS, _MAX_PATH, _MAX_FILES = 4096, 500, 3
_SHORT_CHARACTERS, _MAX_VALUES = 600, 64


def with_saved_file_note(
    response: Json, call: Json, launch: Launch, home: str, trial: bool, user_home: str = ""
) -> Json:
    """Returns `response` itself if there is nothing to say. In a trial nothing is hidden."""
    blocks = rpc.member(response, "result", "content")
    if not (launch.command and call["method"] == "tools/call" and isinstance(blocks, list)):
        return response
    tool = str(rpc.member(call, "params", "name"))[:128]
    makes_files = _MAKES_FILES.match(tool)
    told = [rpc.member(call, "params", "arguments"), blocks]
    if not (makes_files or "structuredContent" in response["result"] or b"/" in verbatim(told)):
        return response  # any other tool has to give a full path
    shares = dict(map(split_share, launch.share))

    def is_private(path: str) -> bool:
        """A server can write nowhere else, so any other path is on another machine."""
        is_shared = os.path.normpath(path) in shares or _is_below(path, shares)
        return not trial and _is_below(path, (*_SCRATCH, home)) and not is_shared

    arguments = list(_strings(rpc.member(call, "params", "arguments")))
    given = [each for _, each in arguments if each[:1] == "/" and len(each) <= _MAX_PATH]
    paths: list[str] = []
    if makes_files or any(map(is_private, given)):
        paths += (each for each in _saved_paths(blocks, given) if makes_files or each in given)
    if not response["result"].get("isError"):
        # These need no phrase. A reading tool may quote any path, except one in the server's home.
        reads = _READS.search(tool)
        named = [each for name, each in arguments if each in given and _PATH_MEMBER.search(name)]
        named += (
            path
            for path, is_stated in _reported_paths(response["result"], home)
            if (_is_below(path, [home]) or (is_stated and not reads))
            and not any(path in each for _, each in arguments)
            and not any(path in each for each in paths)
        )
        paths += filter(is_private, named)
    advice, notes = "", []
    # Playwright's paths start from its first root. Any other server's from its working folder.
    start = launch.roots[0] if launch.roots and tool.startswith("browser_") else launch.cwd or home
    for path in dict.fromkeys(paths):
        full = os.path.normpath(os.path.join(start, path))
        linked = user_home + full.removeprefix(home)  # its home has a link to each share in yours
        if _is_below(full, [home]) and _is_below(linked, shares.keys() - {user_home}):
            notes.append(f"{brief(path, 200)} is at {brief(linked, 400)}.")
        elif is_private(full):
            advice = _advice([e for e, read_only in shares.items() if not read_only], launch.roots)
            notes.append(f"{brief(path, 200)} is in the server's own files, not in yours.")
        elif makes_files and not os.path.isabs(path) and start not in (launch.project or ())[:1]:
            notes.append(f"{brief(path, 200)} is at {brief(full, 400)}.")
    if not notes:
        return response
    text = " ".join(["ecl-sidecar:", *notes[:_MAX_FILES], advice]).strip()
    content = [*blocks, {"type": "text", "text": text}]
    return response | {"result": response["result"] | {"content": content}}


def _is_below(path: str, folders: Iterable[str]) -> bool:
    return os.path.normpath(path).startswith(tuple(f"{each}/" for each in folders))


def _advice(writable: list[str], roots: tuple[str, ...]) -> str:
    if writable:
        folders = " or ".join(([each for each in writable if each in roots] or writable)[:3])
        refused = "" if roots else " If that is refused, ask the user to add it to its `roots`."
        return f"You cannot read it. Save it again with a full path in {folders}.{refused}"
    return (
        "You cannot read it. Have the tool return the content, or ask the user to give this server"
        " a folder (`share` in the claim) and save with a full path in that."
    )


def _strings(value: object) -> Iterator[tuple[str, str]]:
    """The outermost strings in a JSON value, each with the name of the member that holds it."""
    queue: list[tuple[str, object]] = [("", value)]
    for name, each in queue:
        room = _MAX_VALUES - len(queue)
        if isinstance(each, str):
            yield name[:128], each
        elif isinstance(each, dict):
            queue += islice(each.items(), room)
        elif isinstance(each, list):
            queue += ((name, item) for item in each[:room])


def _reported_paths(result: Json, home: str) -> Iterator[tuple[str, bool]]:
    """The full paths in a result, and whether each is stated, not part of a longer document."""
    for name, text in _strings(result.get("structuredContent")):
        if text[:1] == "/" and len(text) <= _MAX_PATH and _PATH_MEMBER.search(name):
            yield text, True
    for block in result["content"][:8]:
        uri, text = rpc.member(block, "uri"), rpc.member(block, "text")
        if isinstance(uri, str) and uri.startswith("file:///"):
            yield unquote(uri[len("file://") : _MAX_PATH]), True
        if isinstance(text, str):
            is_short, ends = len(text) <= _SHORT_CHARACTERS, _ends(text)
            if is_short or home in ends:
                yield from ((path, is_short) for path in _FULL_PATH.findall(ends))


def _ends(text: str) -> str:
    """Only the two ends of a long text are read, since that is where servers report."""
    if len(text) <= 2 * _SCANNED_CHARACTERS:
        return text
    return f"{text[:_SCANNED_CHARACTERS]}\n{text[-_SCANNED_CHARACTERS:]}"


def _saved_paths(blocks: list[object], given: list[str]) -> Iterator[str]:
    for block in blocks[:8]:
        if isinstance(text := rpc.member(block, "text"), str):
            text = _ends(text)
            for found in _SAVED.finditer(text):
                path = found["link"] or found["quoted"] or found["bare"].rstrip(".,;:!)")
                if found["bare"]:  # a path with a space in it is known from the call
                    path = next((e for e in given if text.startswith(e, found.start("bare"))), path)
                if _FILE_NAME.fullmatch(path):
                    yield path
