import argparse
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolrun import InvalidPolicy, Policy, load_policies
from toolrun.cli.options import add_execution_options, build_policies

POLICY_FILE_TEXT = """\
[defaults]
timeout = 5
read = ["données"]

[tools.cat]
memory = "256MiB"
env = { MODE = "fast" }

[tools."no files"]
read = []
"""


def build_policies_from_flags(*argv):
    parser = argparse.ArgumentParser()
    add_execution_options(parser)
    return build_policies(parser.parse_args(argv))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_tool_table_overrides_defaults_per_key_in_any_encoding(project, encoding, newline):
    path = project / "my réglages" / "policy.toml"
    path.parent.mkdir()
    path.write_text(POLICY_FILE_TEXT, encoding, newline=newline)
    read_path = path.parent / "données"
    assert load_policies("my réglages/policy.toml") == (
        Policy(timeout=5, read=read_path),
        {
            "cat": Policy(timeout=5, read=read_path, memory="256MiB", env={"MODE": "fast"}),
            "no files": Policy(timeout=5),
        },
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[defaults]\n\ntimout = 5", "line 3: unknown key 'timout'. Did you mean `timeout`?"),
        ("# memory = 1\n[defaults]\nmemory = 'lots'", "line 3: `memory` must be"),
        ("[tools.a]\ntimeout = 1\n[tools.b]\ntimeout = 0\n[tools.c]\ntimeout = 1", "line 4: `timeout` must"),
        ("[tools.cpu]\ntimeout = 1\n'cpu' = -1", "line 3: `cpu` must be"),
        ("[tools]\na.cpu = 1\nb = { cpu = '1' }", "line 3: `cpu` must be"),
        ("[defaults]\nread = [\n  'a',\n  '',\n]", "line 2: `read` must be"),
        ("[defaults]\nnetwork = ['http://a b/']", "line 2: `network` must be"),
        ("[defaults]\nisolate = 'no'", "line 2: `isolate` must be"),
        ("[defaults]\n[defaults.read]\ndata = false", "line 2: `read` cannot be a table"),
        ("\ntimeout = 5", "line 2: `timeout` must be in a table"),
        ("\n\n[tool.cat]", "line 3: unknown key 'tool'. Did you mean `tools`?"),
        ("[tools]\ntimeout = 5", "line 2: `tools.timeout` must be a table"),
        ("[[tools]]\nname = 'cat'", "line 1: `tools` must be a table"),
        ("[defaults]\nmemory = 512MiB", "line 2"),
        ("[defaults]\nread = " + "[" * 5000, "not valid TOML"),
        ("#" * (2**20 + 1), "size limit of 1 MiB"),
    ],
    ids=lambda text: text[:30],
)
def test_malformed_file_error_names_field_and_line(write_file, text, message):
    path = write_file("policy.toml", "")
    path.write_text(text)
    with pytest.raises(InvalidPolicy, match=re.escape(message)):
        load_policies(path)


def test_error_line_number_belongs_to_invalid_table(project):
    @given(st.lists(st.integers(0, 3), min_size=1, max_size=8), st.data())
    def check_line_number(comment_counts, data):
        invalid_index = data.draw(st.integers(0, len(comment_counts) - 1))
        lines = []
        for index, comment_count in enumerate(comment_counts):
            lines += [
                f"[tools.t{index}]",
                *["# cpu = 0"] * comment_count,
                f"cpu = {-1 if index == invalid_index else 1}",
            ]
        (project / "policy.toml").write_text("\n".join(lines))
        with pytest.raises(InvalidPolicy, match=f"line {lines.index('cpu = -1') + 1}: `cpu`"):
            load_policies("policy.toml")

    check_line_number()


def test_flags_override_limits_and_add_grants_in_every_table(write_file, project):
    write_file("policy.toml", POLICY_FILE_TEXT + "isolate = false\nnetwork = true")
    policy, policies = build_policies_from_flags(
        "--policy=policy.toml", "--memory=2GiB", "--allow-read=more", "--allow-env=KEY", "--isolate"
    )
    for effective_policy in (policy, *policies.values()):
        assert (
            effective_policy.timeout,
            effective_policy.memory,
            effective_policy.isolate,
            effective_policy.read[-1],
        ) == (5, 2**31, True, "more")
    assert policies["cat"].read == (f"{project}/données", "more")
    assert policies["cat"].env == {"MODE": "fast", "KEY": None}
    assert (policy.network, policies["no files"].network) == (False, True)
    assert not build_policies_from_flags("--policy=policy.toml")[1]["no files"].isolate


def test_hosts_from_file_and_comma_separated_flags_are_merged(write_file):
    write_file("policy.toml", "[defaults]\nnetwork = ['a.example']")
    flags = ["--policy=policy.toml", "--allow-net=b.example:443, *.c.example", "--allow-net=d.example"]
    assert build_policies_from_flags(*flags)[0].network == ("a.example", "b.example:443", "*.c.example", "d.example")
    assert build_policies_from_flags(*flags, "--allow-net=all")[0].network is True
    assert build_policies_from_flags()[0].network is False
    with pytest.raises(InvalidPolicy, match="a b"):
        build_policies_from_flags("--allow-net=all,a b")


def test_policy_file_applies_only_when_passed(tools_file, write_file, run_toolrun):
    for name in ("toolrun.toml", "policy.toml", "conf/policy.toml"):
        write_file(name, f"[tools.cat]\nread = '{'../' * name.count('/')}data'\n[tools.kat]")
    run_toolrun("cat", "path=data/a.txt", exit_code=1)
    process = run_toolrun("--policy", "conf/policy.toml", "cat", "path=data/a.txt")
    assert process.parse_json() == "granted"
    assert "unknown tool 'kat'" in process.stderr


def test_missing_or_repeated_policy_file_is_rejected(project):
    with pytest.raises(InvalidPolicy, match="Cannot read the policy file nowhere"):
        build_policies_from_flags("--policy=nowhere")
    with pytest.raises(InvalidPolicy, match="more than once"):
        build_policies_from_flags("--policy=a", "--policy=b")
