"""The value and the images of `run_code`, in a workspace and on an executor."""

import pytest

from toolrun import Policy, ToolError

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


@pytest.mark.parametrize("is_workspace", [True, False])
def test_last_expression_is_plain_data_or_repr(executor, workspace, is_workspace):
    run_code = (workspace if is_workspace else executor).run_code
    assert run_code("{'a': (1, 2**70)}").value == {"a": [1, 2**70]}
    assert run_code("[int, 1]").value == "[<class 'int'>, 1]"
    assert run_code("import asyncio; await asyncio.sleep(0); len").value == "<built-in function len>"
    assert run_code("value = 1").value is None
    result = run_code("from PIL import Image; image = Image.new('RGB', (1, 1)); image.show(); display(1); image")
    assert result.value.startswith(PNG_SIGNATURE)
    assert (result.images, result.stdout) == ((result.value, result.value), "1\n")
    result = run_code("from PIL import Image; Image.new('RGB', (1, 1)).show(); {'a': {1}}")
    assert (result.value, len(result.images)) == ({"a": [1]}, 1)


def test_each_figure_is_displayed_once(executor):
    with executor.create_workspace(policy=Policy(timeout=120)) as workspace:
        result = workspace.run_code("import matplotlib.pyplot as plt; plt.plot([1]); plt.show(); plt.plot([2])")
        assert "Line2D" in result.value and result.stderr == ""
        assert [image[:8] for image in result.images] == [PNG_SIGNATURE] * 2
        result = workspace.run_code("figure, axes = plt.subplots(); figure")
        assert result.value.startswith("<Figure") and len(result.images) == 1
        with pytest.raises(ToolError):
            workspace.run_code("plt.plot([1]); 1 / 0")
        assert workspace.run_code("1").images == ()


def test_tool_can_return_images(create_executor):
    executor = create_executor(f"def draw(): return {{'charts': [{PNG_SIGNATURE!r}], 'data': b'other'}}")
    assert executor.call("draw").images == (PNG_SIGNATURE,)


@pytest.mark.parametrize("is_workspace", [True, False])
def test_process_pool_runs_function_that_code_defines(executor, workspace, is_workspace):
    source = (
        "from concurrent.futures import ProcessPoolExecutor\n"
        "def double(number): return 2 * number\n"
        "with ProcessPoolExecutor(1) as pool: numbers = list(pool.map(double, [1, 2]))\n"
        "numbers"
    )
    assert (workspace if is_workspace else executor).run_code(source).value == [2, 4]
