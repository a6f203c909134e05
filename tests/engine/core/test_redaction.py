import json

import pytest

from llmobs_tui.engine.apps.app import clean_for_display
from llmobs_tui.engine.apps.secrets import count_keys, masked_diff, masked_file
from llmobs_tui.engine.core.redaction import mask_keys, masked, protect_named, redact

DIGITS = "0123456789"


@pytest.mark.parametrize(
    ("env", "error", "secret"),
    [
        ({"DATABASE_URL": "postgres://u:pw@db/shop"}, "no route to postgres://u:pw@db/shop", "pw"),
        ({"DSN": "mysql://u:p%40ss@db"}, "access denied with p@ss", "p@ss"),
        ({}, "redis://:hunter2@cache:6379 is down", "hunter2"),
        ({"DB_PASSWORD": "x7!"}, "login with 'x7!' failed", "x7!"),
        ({"DB_PASSWORD": "swordfish"}, "password=swordfish was refused", "swordfish"),
        ({"PGPASSWORD": "4711"}, "bad password 4711.", "4711"),
        ({"DB_PASS": "tiger"}, "scott/tiger", "tiger"),
        ({}, "cannot open Server=db;User Id=sa;Password=Hunter2;", "Hunter2"),
        ({}, "jdbc:postgresql://db/x?user=u&password=Zq81&ssl=1", "Zq81"),
        ({}, "redis://u:ab/cd9Q@cache is down", "cd9Q"),
        ({"DB_PW": "Mm77"}, "refused Mm77", "Mm77"),
        ({"DB_PASSWORD_PROD": "walrus"}, "refused walrus", "walrus"),
        ({}, f"https://{'0a' * 16}@o1.example.com/2 is down", "0a0a"),
        ({}, f"Incorrect key sk-proj-{DIGITS * 3}", DIGITS),
    ],
)
def test_an_error_quotes_no_password(env, error, secret):
    protect_named(env)
    assert secret not in clean_for_display(error)


def test_a_weak_password_is_masked_in_no_case_and_no_longer_word():
    protect_named(
        {"DB_PASSWORD": "post", "NEEDS_PASSWORD": "true", "PWD": "/srv", "MAX_TOKEN": "9"}
    )
    assert redact("Where is my post?") == "Where is my post?"
    assert clean_for_display("postgres: true, 9 in /srv") == "postgres: true, 9 in /srv"


def test_an_output_that_quotes_our_own_password_in_its_place_is_masked():
    protect_named({"DATABASE_URL": "postgres://u:pw@db/shop", "DB_PASSWORD": "4711"})
    assert redact("postgres://u:pw@db/shop DB_PASSWORD=4711") == (
        "postgres://u[redacted]db/shop [redacted]"
    )


@pytest.mark.parametrize(
    "key",
    [
        f"sk-ant-api03-{DIGITS * 3}",
        f"sk-Ab{DIGITS * 3}",
        "AKIA" + "ABCDEFGH" * 2,
        f"ghp_{DIGITS * 4}",
        f"xoxb-{DIGITS}-{DIGITS}",
        f"AIza{DIGITS * 3}abcde",
        f"eyJ{DIGITS}.eyJ{DIGITS}.{DIGITS}",
        "-----BEGIN RSA PRIVATE KEY-----\nMIIE+/a=\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_key_of_a_known_form_is_masked_in_text_and_in_json(key):
    assert mask_keys(f"Use {key}, please.") == "Use [redacted], please."
    assert json.loads(mask_keys(json.dumps({"a": f"It is:\n{key}"}))) == {"a": "It is:\n[redacted]"}


@pytest.mark.parametrize(
    "text",
    [
        "sk-learn-is-a-library-for-machine-learning",
        f"task-{DIGITS * 3}",
        "https://example.com:8080/a?to=me@example.com",
        "https://example.com:8080?to=me@example.com",
    ],
)
def test_what_only_looks_like_a_key_stays(text):
    assert mask_keys(text) == text


def test_a_key_is_known_by_the_name_that_it_is_set_under():
    assert (
        mask_keys(f"aws_secret_access_key = wJal/{DIGITS * 3}")
        == "aws_secret_access_key = [redacted]"
    )
    assert mask_keys("http://host:8080/users/@ann") == "http://host:8080/users/@ann"
    protect_named({"SMTP_PASS": "Pa55wordLong99"})
    assert redact("I could not log in with Pa55wordLong99") == "I could not log in with [redacted]"


@pytest.mark.parametrize(
    "line",
    [
        'HEADERS = {"Authorization": "Bearer fish0123"}',
        'client_secret: str | None = "fish0123"',
        'key = os.environ.get("PAY_API_KEY", "fish0123")',
        "key = os.getenv('DB_PASSWORD', 'fish0123')",
    ],
)
def test_a_secret_that_code_sets_is_masked_and_counted(line):
    assert "fish" not in masked_file("a.py", line) and count_keys("a.py", line) == 1


@pytest.mark.parametrize("line", ['PAD_TOKEN = "pad"', "password: never ask for it"])
def test_a_word_is_no_reason_to_reject_a_change(line):
    assert count_keys("a.yaml", line) == 0


def test_each_file_of_a_diff_is_masked_as_its_kind_is():
    diff = "diff --git a/{0} b/{0}\n password: fish\n"
    shown = masked_diff(diff.format("a.yaml") + diff.format("a.md"))
    assert shown == diff.format("a.yaml").replace("fish", "[redacted]") + diff.format("a.md")


@pytest.mark.parametrize(
    ("name", "value", "is_key"),
    [
        ("x-api-key", "abc", True),
        ("password", "a b", True),
        ("Authorization", "Bearer abc", True),
        ("prior_authorization", "approved", False),
        ("reset_password", "sent", False),
        ("next_page_token", "a1" * 10, False),
    ],
)
def test_a_field_is_masked_only_where_it_holds_a_key(name, value, is_key):
    given, kept = {name: value}, {name: "[redacted]" if is_key else value}
    assert masked([given, json.dumps(given)]) == [kept, json.dumps(kept)]
