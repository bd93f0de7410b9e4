"""Parsing of requirements.txt and pyproject.toml."""

import contextlib
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from toolrun_runtimes.launch import SetupFailure

DIGEST = "sha256:" + "ab" * 32
TOKENS = [
    "six",
    "a.whl",
    "==1",
    "[x]",
    ";",
    "os_name",
    "==",
    "'a'",
    "'",
    " ",
    "\\",
    "\n",
    "#",
    "-e",
    "-r",
    ".",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_requirements_file_is_parsed_with_any_encoding_and_newline(project, read_tool_requirements, encoding, newline):
    text = (
        "Requests[socks] >= 2  # café\n\n  # a comment \\\n"
        f"six==1.16.0 \\\n    --hash={DIGEST}\n    # via requests\n"
        "pywin32\t; sys_platform == 'win32'"
    )
    (project / "requirements.txt").write_bytes(text.replace("\n", newline).encode(encoding))
    assert str(read_tool_requirements()).splitlines() == [
        'pywin32; sys_platform == "win32"',
        "requests[socks]>=2",
        f"six==1.16.0 --hash={DIGEST}",
    ]


def test_string_form_ignores_order_spelling_and_comments(read_requirements):
    assert (
        str(read_requirements("a_b>=1,<2\nc"))
        == str(read_requirements("# new\nC\nA.B <2, >=1\nc"))
        != str(read_requirements("a_b>=1\nc"))
    )


def test_cyclic_includes_and_constraints_are_followed(write_file, read_requirements):
    write_file("more deps/base.txt", "idna\n-r ../requirements.txt\n--constraint=pins.txt")
    write_file("more deps/pins.txt", "idna<4")
    assert str(read_requirements('six\n-r "more deps/base.txt"')) == "constraint idna<4\nidna\nsix"


def test_index_options_are_ignored_and_their_values_discarded(read_requirements):
    requirement_set = read_requirements(
        "-i https://user:secret@example.com/simple\n--extra-index-url=https://example.com\n--pre\nsix"
    )
    assert str(requirement_set) == "six"
    assert len(requirement_set.ignored_options) == 3
    assert "example" not in repr(requirement_set)


@pytest.mark.parametrize("line", ["-e .[fast]", ".[fast]", "--editable ./[fast]", "-e file:.[fast]"])
def test_self_reference_expands_to_project_dependencies(write_file, read_requirements, line):
    write_file(
        "pyproject.toml",
        "[project]\ndependencies = ['six']\noptional-dependencies = {fast = ['idna'], x = ['y']}",
    )
    assert str(read_requirements(line)) == "idna\nsix"


def test_poetry_dependencies_are_converted(write_file, read_tool_requirements):
    write_file(
        "pyproject.toml",
        """
        [tool.poetry.dependencies]
        python = "^3.10"
        a = "^0.2.3"
        b = { version = "~1.2", extras = ["x"], python = "<3.12" }
        c = "*"
        d = "1.4.*"
        e = ">= 1, < 3"
        f = { version = "1", optional = true }
        """,
    )
    assert str(read_tool_requirements()).splitlines() == [
        *("a<0.3,>=0.2.3", 'b[x]<1.3,>=1.2; python_version < "3.12"', "c", "d==1.4.*", "e<3,>=1"),
        *("python <4", "python >=3.10"),
    ]


def test_dynamic_dependencies_are_read_from_file_and_rejected_from_code(write_file, read_tool_requirements):
    project_table = "[project]\ndynamic = ['dependencies']\n"
    write_file("deps.txt", "six")
    write_file("pyproject.toml", project_table + "[tool.setuptools.dynamic]\ndependencies = {file = 'deps.txt'}")
    assert str(read_tool_requirements()) == "six"
    write_file("pyproject.toml", project_table)
    with pytest.raises(SetupFailure, match=r"by running code.*/// script"):
        read_tool_requirements()


@pytest.mark.parametrize(
    "line",
    [
        *("six=1.0", "${TOKEN}", "six===${TOKEN}", "six; os_name == '${TOKEN}'", "six --no-binary :all:"),
        *(
            "six\x1b[2J",
            "--config-settings a=b",
            "-r https://example.com/r.txt",
            "-r missing.txt",
            "-r a\0.txt",
        ),
        "six; " + "(" * 900 + "os_name == 'a'" + ")" * 900,
    ],
    ids=lambda line: ascii(line[:30]),
)
def test_invalid_line_error_has_line_number(read_requirements, line):
    with pytest.raises(SetupFailure, match=r"requirements.txt, line 3: "):
        read_requirements(f"idna \\\n  >=1\n{line}")


@pytest.mark.parametrize("access_method", ["include", "link", "included link", "outside", "outside link"])
def test_hidden_and_outside_files_are_neither_read_nor_echoed(
    write_file, project, read_tool_requirements, access_method
):
    write_file(".env", "hunter2")
    (project.parent / "private.txt").write_text("hunter2")
    (project / "deps.txt").symlink_to(".env")
    if access_method in ("link", "outside link"):
        (project / "requirements.txt").symlink_to(".env" if access_method == "link" else "../private.txt")
    else:
        write_file(
            "requirements.txt", "-r " + {"include": ".env", "outside": "../private.txt"}.get(access_method, "deps.txt")
        )
    with pytest.raises(SetupFailure, match="not read") as error:
        read_tool_requirements()
    assert "hunter2" not in str(error.value)


def test_invalid_line_is_not_echoed(write_file, read_requirements):
    write_file("notes.txt", "PASSWORD=hunter2")
    with pytest.raises(SetupFailure, match=r"notes.txt, line 1") as error:
        read_requirements("-r notes.txt")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("create_file", "message"),
    [
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "not a regular file"),
        (lambda path: path.symlink_to(path), "cannot be read"),
        (lambda path: (path.touch(), os.truncate(path, 1 << 34)), "size limit of 5 MiB"),
        (lambda path: path.write_text("a\n" * 5001), "more than 5000"),
    ],
)
def test_special_and_oversized_files_are_rejected(project, read_tool_requirements, create_file, message):
    create_file(project / "requirements.txt")
    with pytest.raises(SetupFailure, match=message):
        read_tool_requirements()


def test_size_limit_applies_to_total_of_included_files(write_file, read_requirements):
    for name in "ab":
        write_file(f"{name}.txt", "#" * 3_000_000)
    with pytest.raises(SetupFailure, match=r"line 2: the included files exceed the limit"):
        read_requirements("-r a.txt\n-r b.txt")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.lists(st.sampled_from([*TOKENS, "@", "${A}", "--hash=", "/", "\0", "\u2028"]), max_size=8))
def test_parsed_requirement_has_no_requirements_file_syntax(read_requirements, tokens):
    with contextlib.suppress(SetupFailure):
        for requirement in read_requirements("".join(tokens)).requirements:
            if not requirement.url:
                assert requirement.pep508_string[0].isalnum() and requirement.pep508_string.isprintable()
                assert not set(requirement.pep508_string) & set("$#\\")
                assert not requirement.name.endswith(".whl")


def test_self_referring_extras_are_normalized_and_expanded(write_file, read_requirements):
    write_file(
        "pyproject.toml",
        """
        [project]
        name = "My_App"
        dependencies = ["six", "my-app[base]"]
        [project.optional-dependencies]
        base = ["idna"]
        all-in = ["my.app[Fast_IO]; os_name == 'posix'"]
        "fast.io" = ["uvloop; python_version >= '3'", "my-app[all-in]"]
        unused = ["rich"]
        """,
    )
    assert str(read_requirements("-e .[All_In]")).splitlines() == [
        *("idna", "six"),
        'uvloop; os_name == "posix" and python_version >= "3"',
    ]


def test_release_control_and_build_options_are_ignored(read_requirements):
    requirement_set = read_requirements(
        "--all-releases :all:\n--only-final=six\n--no-require-hashes\n--pypi-url https://example.com\n"
        f"six --config-settings='a=b c' -C d=e --hash={DIGEST}"
    )
    assert str(requirement_set) == f"six --hash={DIGEST}"
    assert len(requirement_set.ignored_options) == 6
