"""The agent is told when a saved file is out of its reach, and other results stay as they are."""

import pytest

from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.output.saved_files import with_saved_file_note

HOME = "/var/lib/gateway/servers/browser"
LINK = "### Result\n- [Screenshot of viewport]({})\n### Ran Playwright code\n"


def note(tool, arguments, text, share=("/home/me/app", "/srv/docs:ro"), trial=False, **launch):
    blocks = [{"type": "text", "text": text}]
    response = {"id": 1, "result": {"content": blocks}}
    call = {"method": "tools/call", "params": {"name": tool, "arguments": arguments}}
    launch = Launch(name="browser", command=("/bin/server",), share=share, **launch)
    shaped = with_saved_file_note(response, call, launch, HOME, trial, "/home/me")
    if shaped is response:
        return None
    assert shaped["result"]["content"][:-1] == blocks == [{"type": "text", "text": text}]
    return shaped["result"]["content"][-1]["text"]


def test_a_file_saved_through_a_link_in_its_home_is_found():
    assert note("export", {}, f"Saved to {HOME}/app/a.csv").endswith("is at /home/me/app/a.csv.")


@pytest.mark.parametrize(
    ("tool", "arguments", "text", "path"),
    [
        ("browser_take_screenshot", {"filename": "shot.png"}, LINK, "./shot.png"),
        ("browser_take_screenshot", {}, LINK, ".playwright-mcp/page-1.png"),
        ("browser_click", {}, '- Downloaded file a.csv to "{}"', "my files/a.csv"),
        ("take_screenshot", {}, "Took a screenshot.\nSaved screenshot to {}.", "/tmp/s.png"),
        ("performance_stop_trace", {}, "The raw trace data was saved to {}.", "t.json.gz"),
        ("evaluate_script", {"filePath": "/tmp/a b.json"}, "Output saved to {}.", "/tmp/a b.json"),
        ("write_file", {"path": "/tmp/a"}, "Successfully wrote to {}", "/tmp/a"),
        ("export", {}, "x\n" * 100_000 + "Exported to {}", "/home/me/app/../../../tmp/a.csv"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_outside_the_shares_gets_a_note(tool, arguments, text, path):
    said = note(tool, arguments, text.format(path))
    assert f"{path} is in the server's own files" in said and "path in /home/me/app." in said
    assert "ask the user" in note(tool, arguments, text.format(path), share=())


@pytest.mark.parametrize(
    ("tool", "arguments", "text"),
    [
        ("take_screenshot", {}, "Saved screenshot to /home/me/app/s.png."),
        ("read_file", {"path": "/home/me/app/log"}, "Saved screenshot to /tmp/s.png."),
        ("read_pdf", {"path": "README.md"}, "- [Guide](README.md)"),
        ("upload", {"path": "/Work/a.txt"}, "Saved to /Work/a.txt"),
        ("fetch", {"url": "https://example.com"}, "It is saved to /tmp/a.txt"),
        ("write_file", {"path": "notes.txt"}, "Successfully wrote to notes.txt"),
        ("browser_evaluate", {}, "- [Docs](https://example.com/a.html)\nSaved to favourites."),
    ],
)
def test_a_shared_file_or_a_mere_mention_gets_none(tool, arguments, text):
    assert note(tool, arguments, text) is None


def test_a_file_that_is_readable_under_another_path_is_located():
    text = LINK.format("../../../../../home/me/app/s.png")
    assert note("browser_take_screenshot", {}, text).endswith("is at /home/me/app/s.png.")
    text = LINK.format("./s.png")
    assert note("browser_take_screenshot", {}, text, trial=True).endswith(f"at {HOME}/s.png.")
    said = note("browser_take_screenshot", {}, text, roots=("/home/me/app",))
    assert said.endswith("is at /home/me/app/s.png.")


@pytest.mark.parametrize(
    ("tool", "arguments", "text", "path"),
    [
        ("make_chart", {"options": {"output_path": "/tmp/c.png"}}, "OK", "/tmp/c.png"),
        ("convert", {"destinations": ["/var/tmp/a.docx"]}, "Done.", "/var/tmp/a.docx"),
        ("plot", {}, "Diagramm liegt unter {}.", "/tmp/plot.png"),
        ("text_to_speech", {}, '{{"file": "{}"}}', f"{HOME}/Desktop/a.mp3"),
        ("get_attachment", {}, "x\n" * 400 + "Location: file://{}", f"{HOME}/a.pdf"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_note_needs_no_known_name_or_phrase(tool, arguments, text, path):
    assert f"{path} is in the server's own files" in note(tool, arguments, text.format(path))


def test_a_path_that_is_only_passed_along_gets_none():
    assert note("echo", {"message": "see /tmp/a.txt"}, "Echo: see /tmp/a.txt") is None
    assert note("remember", {"facts": ["/tmp/a.txt"]}, "Noted /tmp/a.txt") is None
    assert note("git_show", {}, "+cat /tmp/a.txt") is None


@pytest.mark.parametrize(
    ("result", "noted"),
    [
        ({"content": [{"type": "resource_link", "uri": "file:///tmp/a%20b.png"}]}, True),
        ({"content": [], "structuredContent": {"image": {"path": "/tmp/a b.png"}}}, True),
        ({"content": [{"type": "text", "text": "No room: /tmp/a.png"}], "isError": True}, False),
    ],
)
def test_a_link_or_structured_result_counts_and_a_failure_does_not(result, noted):
    call = {"method": "tools/call", "params": {"name": "draw", "arguments": {}}}
    launch = Launch(name="browser", command=("/bin/server",))
    shaped = with_saved_file_note({"result": result}, call, launch, HOME, False)
    assert ("is in the server's own files" in str(shaped)) == noted


@pytest.mark.parametrize("path", ["/tmp/repo", "/tmp/repo/", "/tmp/repo/."])
def test_a_shared_folder_itself_is_the_users_too(path):
    assert note("git_status", {"repo_path": path}, "Clean.", share=("/tmp/repo",)) is None
    assert note("git_status", {"repo_path": "/tmp/repo2"}, "Clean.", share=("/tmp/repo",))
