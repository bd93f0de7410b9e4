"""Python packages, run end to end in a worker."""

import os

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.package_samples import build_api_spec, build_python_package, build_tar, read_files, write_files
from toolrun import Executor, InvalidArguments, LimitExceeded, Policy, SetupError, ToolError
from toolrun_worker.loaders.python_package import SchemaValidator

RULES = {"n": {"type": "number", "min": 1, "max": 5}, "mode": {"type": "string", "choices": ["a", "b"]}}
SCHEMA = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/n"}, "mode": {"enum": ["a", "b"]}},
    "required": ["n", "mode"],
    "additionalProperties": False,
    "$defs": {"n": {"type": "number", "minimum": 1, "maximum": 5}},
}


@pytest.fixture
def create_package_executor(project):
    executors = []

    def create_tracked_executor(files, **options):
        executors.append(Executor(write_files(project / "package", files), **options))
        return executors[-1]

    yield create_tracked_executor
    for executor in executors:
        executor.close()


def test_text_stats_counts_and_ranks_words(project):
    def get_stats(text):
        return list(executor.run("text-stats", {"text": text}).values())

    with Executor() as executor:
        assert get_stats("to be or not to be") == [6, 4, ["be", "to", "not"]]
        assert get_stats("the quick brown fox jumps over the lazy dog") == [9, 8, ["the", "brown", "dog"]]
        assert get_stats("Yes, YES - it's 'yes'!") == [4, 2, ["yes", "it's"]]
        assert get_stats("") == [0, 0, []]
    with Executor() as executor:
        executor.add("text-stats", {"top_n": 2})
        assert get_stats("the cat and the hat and the bat") == [8, 5, ["the", "and"]]
        assert executor.command("text-stats", "set_top_n", {"top_n": 1}) == {"top_n": 1}
        assert get_stats("the cat and the hat") == [5, 4, ["the"]]
        with pytest.raises(InvalidArguments, match="top_n"):
            executor.command("text-stats", "set_top_n", {"top_n": -1})


def test_calls_share_one_instance_and_alias_has_separate_instance(create_package_executor):
    executor = create_package_executor(build_python_package())
    executor.add("echo", {"model": "large"}, alias="second")
    for _ in range(3):
        executor.run("echo")
    assert [executor.command(name, "calls") for name in ("echo", "second")] == [3, 0]
    assert executor.command("second", "record")["model"] == "large"


def test_package_can_read_only_its_code_directory(create_package_executor, project):
    source = """
    import pathlib, helper
    class AgentSpaceV1Tool:
        def __init__(self, tool_id, record): ...
        async def execute(self, data):
            return helper.PREFIX + (pathlib.Path(__file__).parent / data["path"]).read_text()
    """
    extra_files = {"code/helper.py": "PREFIX = '>'", "code/data/words": "inside", ".env": "canary"}
    executor = create_package_executor(build_python_package(source=source) | extra_files)
    (project / "package/code/link").symlink_to("../.env")
    assert executor.run("echo", {"path": "data/words"}) == ">inside"
    for path in ("../.env", "link"):
        with pytest.raises(ToolError):
            executor.run("echo", {"path": path})


def test_archived_package_runs(project):
    (project / "echo.tar.gz").write_bytes(build_tar(build_python_package(), "gz"))
    with Executor("echo.tar.gz") as executor:
        assert executor.run("echo", {"a": 1}) == {"a": 1}


def test_unsandboxed_run_does_not_modify_package_directory(create_package_executor, project):
    executor = create_package_executor(build_python_package(), policy=Policy(isolate=False))
    executor.run("echo")
    assert read_files(project / "package").keys() == build_python_package().keys()


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"spec.json": '{"tool_id": "echo"}', "code/main.py": ""}, "no code/function.py"),
        (build_python_package(source="x = 1"), "must define the class `AgentSpaceV1Tool`"),
        (build_python_package(source="class AgentSpaceV1Tool:\n def __init__(*a): ..."), "must have the method"),
        (build_python_package(source="def broken(:"), "SyntaxError"),
        (build_python_package(source="import absent_module"), "(?s)absent_module.*requirements.txt"),
    ],
)
def test_load_failure_reports_cause(create_package_executor, files, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        create_package_executor(files).run("echo")


@pytest.mark.parametrize(
    ("record", "is_required_by_default"),
    [
        ({"tool_api_spec": build_api_spec(SCHEMA)}, True),
        ({"tools_api_spec": {"input": RULES, "output": {}}}, False),
        ({"tool_api_spec": RULES}, True),
    ],
)
def test_input_is_validated_for_each_api_spec_format(create_package_executor, record, is_required_by_default):
    executor = create_package_executor(build_python_package(**record))
    valid_arguments = {"n": 5, "mode": "a", "tool_model": {"llm_type": "any"}}
    assert executor.run("echo", valid_arguments) == valid_arguments
    invalid_cases = [
        ("n", valid_arguments | {"n": 6}),
        ("n", valid_arguments | {"n": "1"}),
        ("mode", valid_arguments | {"mode": "c"}),
    ]
    for field, arguments in invalid_cases + [("mode", {"n": 1})] * is_required_by_default:
        with pytest.raises(InvalidArguments, match=f'[`"]{field}[`"]'):
            executor.run("echo", arguments)
    assert executor.command("echo", "calls") == 1


def test_remote_schema_reference_is_rejected_despite_network_grant(create_package_executor, server):
    server.pages["/schema"] = (200, {})
    package = build_python_package(tool_api_spec=build_api_spec({"$ref": f"{server.url}/schema"}))
    with pytest.raises(SetupError, match="has no external references"):
        create_package_executor(package, policy=Policy(network=True)).run("echo")
    assert not server.requests


def test_exponential_schema_validation_times_out(create_package_executor):
    exponential_definitions = {f"d{depth}": {"allOf": [{"$ref": f"#/$defs/d{depth + 1}"}] * 2} for depth in range(50)}
    schema = {"$ref": "#/$defs/d0", "$defs": exponential_definitions | {"d50": {"minProperties": 0}}}
    executor = create_package_executor(
        build_python_package(tool_api_spec=build_api_spec(schema)), policy=Policy(timeout=0.5)
    )
    with pytest.raises(LimitExceeded):
        executor.run("echo", {"a": 1})


TYPES = st.sampled_from(["string", "integer", "number", "boolean", "array", "object"])
FIELDS = st.sampled_from("abc")
VALUES = st.sampled_from([None, True, 1, 1.0, 1.5, "x", [], {}])


@given(
    st.dictionaries(FIELDS, st.fixed_dictionaries({"type": TYPES}, optional={"minimum": st.just(2)})),
    st.lists(FIELDS, unique=True),
    st.dictionaries(FIELDS, VALUES),
)
def test_validation_fast_path_accepts_only_valid_arguments(properties, required, arguments):
    schema = {"type": "object", "properties": properties, "required": required}
    validator = SchemaValidator(schema, os.path.dirname(jsonschema_rs.__file__))
    assert not validator._passes_fast_path(arguments) or jsonschema_rs.is_valid(schema, arguments)
