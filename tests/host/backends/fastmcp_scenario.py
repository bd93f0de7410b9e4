"""Sends fixed code to a real FastMCP server in code mode. `test_backends.py` runs this file as a script."""

import asyncio
import os

from fastmcp import Client, FastMCP
from fastmcp.experimental.transforms.code_mode import CodeMode

from toolrun.backends.fastmcp import ToolrunSandboxProvider

provider = ToolrunSandboxProvider()
server = FastMCP("test", transforms=[CodeMode(sandbox_provider=provider, max_tool_calls=5)], mask_error_details=True)
barrier = asyncio.Barrier(3)


@server.tool
def add(a: int, b: int) -> int:
    return a + b


@server.tool
async def meet() -> int:
    return await barrier.wait()


@server.resource("data://greeting")
def get_greeting() -> str:
    return "hello"


async def main():
    async with Client(server) as client:

        async def execute_code(code):
            result = await client.call_tool("execute", {"code": code}, raise_on_error=False)
            return result.is_error, result.content[0].text

        code = "total = await call_tool('add', {'a': 1, 'b': 2})\nif total:\n    return total['result']\nreturn 0"
        assert await execute_code(code) == (False, "3")
        code = "import asyncio\nreturn len(await asyncio.gather(*(call_tool('meet', {}) for _ in range(3))))"
        assert await execute_code(code) == (False, "3")
        assert await execute_code("await read_resource('data://greeting')") == (False, "hello")
        assert await execute_code(f"import os\nreturn os.getpid() != {os.getpid()}") == (False, "true")
        for code, expected_text in {
            "return total": "NameError",
            "return (": "SyntaxError",
            "await call_tool('add', {'a': 1})": "Valid parameters for add",
            "while True: await call_tool('add', {'a': 1, 'b': 2})": "Tool call limit exceeded",
        }.items():
            is_error, text = await execute_code(code)
            assert is_error and expected_text in text, text
    code = "x += 1\ny = 1\ndef increment():\n    global y\n    y += 1\nincrement()\nreturn await double(x + y)"
    assert await provider.run(code, inputs={"x": 1}, external_functions={"double": lambda value: 2 * value}) == 8
    provider.close()


asyncio.run(main())
