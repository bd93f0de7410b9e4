"""The definition of a credential."""

import pytest

from toolrun import Policy
from toolrun.permissions.credentials import find_credentials, find_package_credentials, find_policy_credentials


@pytest.mark.parametrize(
    "name",
    ["API_KEY", "apiKey", "APIKEY", "KEY2", "GH_TOKEN", "client-secret", "PGPASSWORD", "DB_PASS", "MY_CREDENTIALS"],
)
def test_value_of_eight_characters_with_credential_name_is_credential(name):
    assert find_credentials({name: "12345678\n"}) == {"12345678"}
    assert not find_credentials({name: "1234567"})


@pytest.mark.parametrize("name", ["MONKEY", "KEYBOARD", "TOKENIZER", "BYPASS", "PATH", "REGION", "KEY_FILE"])
def test_value_with_other_name_is_not_credential(name):
    assert not find_credentials({name: "12345678"})


@pytest.mark.parametrize("path", ["/run/secrets/token", "~/.ssh/id_rsa", "./keys/first", "keys/account.json"])
def test_path_is_not_credential(path):
    assert not find_credentials({"APP_CREDENTIALS": path})


def test_base64_key_with_leading_slash_is_credential():
    key = "/k7Qm2xLp/9RtVw4ZbNc8HsJd3FgYe6UaKo1PiXq"
    assert find_credentials({"SECRET_ACCESS_KEY": key}) == {key}


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgres://app:p%40ss@db/main", {"p%40ss", "p@ss"}),
        ("redis://:a/b@cache", {"a/b"}),
        ("jdbc:mysql://db/main?user=app&password=abc", {"abc"}),
        ("https://example.com:8443/users/@user", set()),
    ],
)
def test_url_password_is_credential_under_any_name(url, expected):
    assert find_credentials({"ENDPOINT": url}) == expected


def test_policy_credentials_include_host_values(monkeypatch):
    monkeypatch.setenv("HOST_TOKEN", "from-the-host")
    policy = Policy(env={"HOST_TOKEN": None, "UNSET_TOKEN": None, "API_KEY": "from-the-code"})
    assert find_policy_credentials(policy) == {"from-the-host", "from-the-code"}


def test_package_credentials_include_nested_settings():
    record = {
        "default_tool_usage_credentials": {"login": "declared-value"},
        "tool_parameters": {"models": [{"api_key": "nested-value", "region": "eu-north-1"}]},
    }
    assert find_package_credentials(record) == {"declared-value", "nested-value"}
