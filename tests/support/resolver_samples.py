"""Source code of the sample tools for the resolver tests."""

FUNCTIONS_SOURCE = '''
    from __future__ import annotations
    import os, time
    from typing import Literal

    class BaseTool: ...

    def add(a: int, b: int = 2, *, mode: Literal["x", "y"] | None = None, items: list[CustomType] = ()) -> int:
        """Add two numbers.

        Second paragraph.
        """
        return a + b

    class CustomType: ...

    async def sleep_and_get_pid(seconds: float):
        time.sleep(seconds)
        return os.getpid()
'''


TOOL_CLASS_SOURCE = """
    class BaseTool: ...

    class CalculatorTool(BaseTool):
        name = "calculator"
        description = "Perform basic math operations"

        def _run(self, operation: str) -> str:
            return f"{operation} = 42"
"""
