import pytest

from toolrun import (
    ToolResolver,
)


@pytest.fixture
def resolver(project):
    with ToolResolver() as resolver:
        yield resolver
