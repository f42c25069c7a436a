import pytest


@pytest.fixture(scope="session")
def places_holding():
    """Where the text of any of these secrets shows: in any file, listing or answer."""

    def search(gateway, secrets):
        gateway.run("export", exported := gateway.folder / "exported")
        assert list(exported.glob("records/*"))
        texts = {"the agent": b"".join(line for each in gateway.clients for line in each.lines)}
        texts |= {command: gateway.run(command).stdout.encode() for command in ("log", "status")}
        for path in gateway.folder.rglob("*"):
            if path.is_file():
                texts[path] = path.read_bytes()
        return [place for place, text in texts.items() if any(s.encode() in text for s in secrets)]

    return search
