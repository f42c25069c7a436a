import base64
import json
import random
import string
from urllib.parse import quote

import pytest

from ecl_sidecar.credentials import (
    is_certain_credential,
    is_credential,
    maskable_parts,
    searchable_forms,
)

RANDOM = "Zq8x2LmN4vB7kP1sD9fG3hJ6"
UUID = "3f2b8c1e-9a4d-4e7b-b1c2-5d6e7f8a9b0c"
SETTINGS = f"""
STAGE=production DEFAULT_BRANCH=develop MAX_ROWS=100000 COLLECTION=content AUTH_MODE=oauth2
AWS_REGION=us-east-1 MODEL=claude-3-5-sonnet-20241022 SLACK_TEAM_ID=T01234567 MAX_TOKENS=4096
TENANT_ID={UUID} OAUTH_CLIENT_ID={RANDOM} TOKEN_LIMIT=25000 JIRA_PROJECT_KEY=PLATFORM
SESSION_TIMEOUT=360000 OAUTH_REDIRECT_URI=http://localhost:3000/callback USE_AUTH=true
AUTH_URL=https://login.example.com/oauth SSH_KEY=~/.ssh/id_ed25519 TOKEN_FILE=/tmp/{RANDOM}
GOOGLE_APPLICATION_CREDENTIALS=service-account.json KUBECONFIG=/home/me/.kube/config
SUPABASE_URL=https://a1b2c3d4e5f6g7h8i9j0.supabase.co DATABASE_URL=postgres://me@db/app
GIT_AUTHOR_NAME=Someone WAREHOUSE=analytics-eu-west PYTHON=python3.12 PRIVATE_REPOS=included
REMOTE=https://me@git.example.com/a.git REGISTRY=http://localhost:4873/@scope/a
FUNCTION_TAG_KEY=team-that-owns-it SECRET_ARN=arn:aws:secretsmanager:eu-west-1:1:secret:db-Xy12Ab
""".split()
TOKENS = [
    ("GITHUB_PERSONAL_ACCESS_TOKEN", f"ghp_{RANDOM}"),
    ("ANYTHING", RANDOM),
    ("ANYTHING", "Tr0ub4dor&3"),
    ("USER_ID", f"ghp_{RANDOM}"),
    ("TOKEN_FOR_ORG", RANDOM),
    ("DB_PASS_CLUSTER", RANDOM),
    ("EXA_API_KEY", UUID),
    ("AWS_SECRET_ACCESS_KEY", f"/{RANDOM}/{RANDOM}"),
    ("SMTP_PASS", "qzvkxwpbtrmlhgfd"),
    ("PASSPHRASE", "correct horse battery staple"),
    ("SLACK_WEBHOOK_URL", "https://hooks.example.com/services/a/b/c"),
    ("DATABASE_URL", "postgres://app:sunshine@db.example.com/app"),
]
WEAK = [
    *(
        ("PGPASSWORD", each)
        for each in ("postgres", "root", "contraseña", "Password123", "my-password")
    ),
    ("POSTGRES_PASSWORD", "mysecretpassword"),
    ("PIN", "12345678"),
    ("API_KEY", "your-api-key-here"),
    ("DB", "postgres://postgres:postgres@localhost:5432/postgres"),
]


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_is_no_credential_and_is_never_masked(setting):
    name, value = setting.split("=")
    assert not is_credential(name, value) and not maskable_parts(name, value)


@pytest.mark.parametrize(("name", "value"), [("REDIS_AUTH", "sunshine"), ("PAGE", UUID)])
def test_a_doubtful_value_is_brokered_by_default_and_may_be_declared_a_setting(name, value):
    assert is_credential(name, value) and not is_certain_credential(name, value)
    assert is_certain_credential("PASSWORD", value)


def test_ordinary_words_are_no_authorization_header():
    assert not is_credential("TITLE", "A basic example of Basic Training")
    assert is_credential("TITLE", "Basic bWU6aHVudGVyMg==")


@pytest.mark.parametrize(("name", "value"), TOKENS)
def test_a_token_is_a_credential_and_is_masked(name, value):
    assert is_certain_credential(name, value) and value in maskable_parts(name, value)


@pytest.mark.parametrize(("name", "value"), WEAK)
def test_a_weak_password_is_a_credential_and_is_never_masked(name, value):
    assert is_credential(name, value) and not maskable_parts(name, value)


@pytest.mark.parametrize("letters", [string.hexdigits[:16], string.ascii_letters + "0123456789+/"])
def test_every_generated_token_is_masked(letters):
    chance = random.Random(1)
    for _ in range(2000):
        token = "".join(chance.choices(letters, k=chance.randrange(20, 64)))
        assert token in maskable_parts("API_KEY", token)


@pytest.mark.parametrize(
    ("name", "value", "inner"),
    [
        ("KEY", f"-----BEGIN PRIVATE KEY-----\n{RANDOM}\n-----END PRIVATE KEY-----", {RANDOM}),
        ("URL", "postgres://me:s3cr%40t-word@db.test/x", {"s3cr%40t-word", "s3cr@t-word"}),
        ("URL", "postgres://me:postgres@db.test/x", set()),
        ("URL", f"https://mcp.example.com/{RANDOM}/mcp", {RANDOM}),
        ("AUTH", f"Bearer {RANDOM}", {RANDOM}),
        ("HEADERS", json.dumps({"Authorization": f"Bearer {RANDOM}", "V": "2022-06-28"}), {RANDOM}),
        ("ACCOUNT_KEY", json.dumps({"type": "service_account", "secret": RANDOM}), {RANDOM}),
        ("AUTHORIZATION", base64.b64encode(b"me:hunter2").decode(), {"me:hunter2"}),
    ],
)
def test_only_the_secret_parts_of_a_value_are_masked_alone(name, value, inner):
    assert set(maskable_parts(name, value)) == {value, *inner}


@pytest.mark.parametrize(
    "encode",
    [
        json.dumps,
        repr,
        quote,
        lambda secret: json.dumps(secret).replace("/", "\\/"),
        lambda secret: json.dumps(json.dumps(secret)),
        lambda secret: json.dumps(secret, ensure_ascii=False).replace("&", "\\u0026"),
        *(lambda s, n=n: base64.b64encode(b"u" * n + s.encode()).decode() for n in range(3)),
    ],
)
def test_the_usual_encodings_are_found(encode):
    secret = 'c0rrect-h0rse/"ba+tt&ery é'
    assert any(form in encode(secret) for form in searchable_forms("TOKEN", secret))


@pytest.mark.parametrize(
    "written",
    [
        "Zq8x!2L*m(N4~v'B7%2B%26%3D",  # JavaScript's encodeURIComponent
        "Zq8x%212L*m%28N4%7Ev%27B7%2B%26%3D",  # a form, from JavaScript or Java
        r"Zq8x!2L*m(N4~v\u0027B7\u002B\u0026=",  # JSON from .NET
    ],
)
def test_the_encodings_of_other_languages_are_found(written):
    assert written in searchable_forms("PASSWORD", "Zq8x!2L*m(N4~v'B7+&=")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("STORED", "correct-horse-battery-staple"),
        ("STORED", "correcthorsebatterystaple"),
        ("VAULT", "purple monkey dishwasher"),
        ("GMAIL", "qzvk xwpb trml hgfd"),
        ("GMAIL", "qzvkxwpbtrmlhgfd"),
        ("UNLOCK", "My dog has 3 fleas!"),
        ("UNLOCK", "Summer.Holiday.Lisbon.2024"),
        ("LICENCE", "4028-1957-3602-8471-9355"),
        ("ACCOUNT", "correct horse battery staple"),
    ],
)
def test_a_stored_passphrase_is_masked_without_a_credentials_name(name, value):
    assert maskable_parts(name, value) == [value]


@pytest.mark.parametrize(
    "setting",
    [
        "BUCKET=acme-nightly-build-artifacts",
        "COLLECTION=customer-support-knowledge-base",
        "TARGET=acme-production-analytics",
        "BACKEND=search.internal.example.com:9200",
        "CONTACT=someone.else@example.com",
        "FEATURES=repos,issues,pull_requests",
        "SOURCE=modelcontextprotocol/servers",
        "SINCE=2024-01-01T00:00:00Z",
        "GRANT=client_credentials",
        "JAVA_OPTS=-Xmx2g -Dfile.encoding=UTF-8",
        "GIT_COMMIT=7df5aa12929db919443e211250c82969d7a325a2",
    ],
)
def test_a_long_setting_in_the_broker_is_not_masked(setting):
    assert not maskable_parts(*setting.split("=", 1))
