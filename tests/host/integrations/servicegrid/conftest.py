import pytest

from support.package_samples import TEXT_STATS_DIRECTORY, build_python_package, build_script_package, read_files
from support.web_fixtures import *  # noqa: F403
from toolrun import AgentTools


@pytest.fixture
def registry_url(registry):
    registry.add_package(read_files(TEXT_STATS_DIRECTORY))
    registry.add_package(
        build_python_package("weather-forecast", tool_search_description="Tomorrow's weather in a city")
    )
    registry.add_package(build_script_package())
    return registry.url


@pytest.fixture
def tools(registry_url):
    with AgentTools(tools_db_url=registry_url) as tools:
        yield tools
