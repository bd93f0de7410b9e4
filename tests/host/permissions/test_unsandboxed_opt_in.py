import pytest

from toolrun import Executor, InvalidPolicy, Policy

OPT_IN_VARIABLES = ("TOOLRUN_ALLOW_LOCAL_TOOLS", "PRAISONAI_ALLOW_LOCAL_TOOLS")
UNSANDBOXED_POLICY = Policy(isolate=False)


@pytest.fixture(autouse=True)
def unset_opt_in_variables(monkeypatch):
    for name in OPT_IN_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("file_name", ["tools.py", "tools/marks.py"])
@pytest.mark.parametrize(
    "executor_options", [{"policy": UNSANDBOXED_POLICY}, {"policies": {"mark": UNSANDBOXED_POLICY}}]
)
def test_implicitly_discovered_tool_is_not_imported_without_sandbox(write_file, project, file_name, executor_options):
    write_file(file_name, "open('imported', 'w').close()\ndef mark(): pass")
    with Executor(**executor_options) as executor:
        for operation in (executor.run, executor.describe, lambda name: executor.add(name, alias="other")):
            with pytest.raises(InvalidPolicy, match=" or ".join(f"{name}=true" for name in OPT_IN_VARIABLES)):
                operation("mark")
    assert not (project / "imported").exists()


@pytest.mark.parametrize("variable", OPT_IN_VARIABLES)
def test_either_variable_opts_in_when_true(tools_file, run_toolrun, monkeypatch, variable):
    monkeypatch.setenv(variable, "false")
    run_toolrun("--no-isolate", "cat", "path=private/a.txt", exit_code=2)
    monkeypatch.setenv(variable, "True")
    assert run_toolrun("--no-isolate", "cat", "path=private/a.txt").parse_json() == "secret"


def test_explicit_path_and_builtin_tool_need_no_opt_in(tools_file, run_toolrun):
    assert run_toolrun("--no-isolate", "--tools", "tools.py", "cat", "path=private/a.txt").parse_json() == "secret"
    assert run_toolrun("--no-isolate", "text-stats", "text=a").parse_json()["word_count"] == 1


def test_policy_file_and_env_file_cannot_opt_in(tools_file, write_file, run_toolrun):
    write_file("policy.toml", "[defaults]\nisolate = false")
    write_file(".env", f"{OPT_IN_VARIABLES[0]}=true")
    flags = ["--policy=policy.toml", "--env-file=.env", "cat", "path=private/a.txt"]
    assert "Refusing to run" in run_toolrun(*flags, exit_code=2).stderr
    run_toolrun("--isolate", *flags, exit_code=1)
