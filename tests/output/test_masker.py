import base64
import random

import msgspec
import pytest

from ecl_sidecar.ecl.canonical import parse, verbatim
from ecl_sidecar.output.masker import MASKED, Masker
from ecl_sidecar.output.secret_hashes import hash_secret

TOKEN, DIGITS = "ghp_Zq8x2LmN4vB7kP1sD9fG3hJ6", "40281957360284719355"
STORED = {"TOKEN": TOKEN, "PIN": DIGITS, "PGPASSWORD": "postgres", "STAGE": "production"}
STORED |= {"COLLECTION": "content", "MAX_ROWS": "100000", "PASSWORD": 'c0rrect"h0rse\\é\t!'}
HASHES = [each for name, value in STORED.items() for each in hash_secret("p", name, value)]
masker = Masker("a deployment", HASHES)
ENCODED = base64.b64encode(f"KEY={TOKEN}\n".encode()).decode()


def answer(**result):
    return {"jsonrpc": "2.0", "id": 1, "result": result}


def text(words):
    return answer(content=[{"type": "text", "text": words}])


def mask_of(masker):
    return masker.message(answer(a=TOKEN)).message["result"]["a"]


MASK = mask_of(masker)


def test_settings_and_weak_passwords_in_the_store_change_nothing():
    message = text("postgres_backup in production")
    message["result"]["structuredContent"] = {"content": 21000005, "postgres": parse(b"1.50")}
    assert masker.message(message) == (message, "", False)


def test_a_masked_result_says_so():
    message = text(f"a {TOKEN} b")
    message["result"]["structuredContent"] = {"uri": TOKEN, "n": parse(b"1.50")}
    masked = masker.message(message)
    result = masked.message["result"]
    assert result["content"][0]["text"] == f"a {MASK} b" and MASK.startswith("[secret TOKEN][")
    assert "masked the secret TOKEN of p" in result["content"][1]["text"]
    assert verbatim(result["structuredContent"]) == f'{{"uri":"{MASK}","n":1.50}}'.encode()
    assert (result["_meta"][MASKED], masked.note) == (
        ["TOKEN of p"],
        "masked the secret TOKEN of p",
    )


@pytest.mark.parametrize(
    "result",
    [
        {"structuredContent": {TOKEN: 1}},
        {"structuredContent": {"n": int(DIGITS)}},
        {"content": [{"type": "image", "mimeType": "image/png", "data": ENCODED}]},
        {"contents": [{"uri": "file:///a", "blob": ENCODED}]},
        {"contents": [{"uri": f"https://a.test/?key={TOKEN}", "text": ""}]},
        {"resultType": "input_required", "requestState": ENCODED},
        {"nextCursor": TOKEN},
    ],
)
def test_an_answer_that_a_mask_would_break_is_withheld(result):
    masked = masker.message(answer(**result))
    assert masked.withheld and masked.message.keys() == {"jsonrpc", "id", "error"}
    assert "of p" in masked.message["error"]["message"]
    assert not masker.secrets_in(verbatim(masked.message))


def test_a_secret_is_found_wherever_it_stands_among_near_misses():
    chance = random.Random(1)
    for _ in range(300):
        name = chance.choice(["TOKEN", "PIN", "PASSWORD"])
        secret = STORED[name]
        pieces = [secret[2:], secret[:-2], "\\", '"', "\n", "é", secret[-6:]]
        before, after = ("~".join(chance.choices(pieces, k=chance.randrange(4))) for _ in "ab")
        assert masker.text(f"{before}~{after}") == f"{before}~{after}"
        assert f"[secret {name}]" in (masked := masker.text(before + secret + after))
        assert secret not in masked


def test_only_this_deployments_masks_count_as_masks():
    for real in (MASK, base64.b64encode(f"KEY={MASK}".encode()).decode()):
        assert Masker("a deployment").holds_mask(verbatim(real))
    for other in ("[secret TOKEN]", mask_of(Masker("another", HASHES))):
        assert not masker.holds_mask(verbatim(other))


def test_the_hashes_hold_only_a_few_bytes_of_a_secret():
    held = msgspec.msgpack.encode(HASHES)
    assert not any(TOKEN[at : at + 7].encode() in held for at in range(len(TOKEN) - 6))


def test_a_flood_of_a_secret_is_masked_and_a_flood_of_its_anchor_is_withheld():
    masked = masker.message(text(f"{TOKEN} " * 100_000)).message
    assert masked["result"]["content"][0]["text"] == f"{MASK} " * 100_000
    assert masker.message(text(TOKEN[-5:] * 1_100_000 + TOKEN)).withheld


@pytest.mark.parametrize("name", ["TOKEN", "PIN", "PASSWORD"])
def test_a_large_text_is_searched_as_a_small_one_is(name):
    padding = "é.*" * 200_000
    assert masker.text(padding) == padding
    assert masker.text(padding + STORED[name]) == f"{padding}[secret {name}]"


@pytest.mark.parametrize("width", [60, 64, 76])
@pytest.mark.parametrize(
    "line_break", ["\n", "\r\n", "\n    ", "\\n", "\n+", "\n-  ", "\n> ", "\n    12\t", "\r\n\t"]
)
def test_base64_is_masked_wherever_its_lines_break(width, line_break):
    def wrapped(before):
        body = base64.b64encode(b"x" * before + TOKEN.encode() + b"y" * 90).decode()
        return line_break.join(body[at : at + width] for at in range(0, len(body), width))

    original = "\n\n".join(map(wrapped, range(60)))
    assert "TOKEN" in masker.secrets_in(verbatim(wrapped(width * 3 // 4 - 9)))
    masked = masker.message(text(original)).message["result"]["content"][0]["text"]
    assert masked.count(MASK) == 60
    assert masked.endswith(original[-90:])


def test_wrapped_binary_content_is_withheld_only_if_it_holds_a_secret():
    for inner, withheld in ((TOKEN, True), (TOKEN[:-3], False)):
        blob = base64.encodebytes(b"x" * 45 + inner.encode()).decode()
        assert masker.message(answer(contents=[{"blob": blob}])).withheld == withheld
