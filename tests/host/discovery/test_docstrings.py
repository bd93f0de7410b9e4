"""Parameter descriptions from docstrings."""

from typing import Annotated

import pytest

from toolrun.discovery.docstrings import apply_docstring_descriptions
from toolrun_worker.arguments import LoadedFunctionTool

GOOGLE_DOCSTRING = """Find items.

    Second paragraph.

    Args:
        query (str): The search query.
        limit: Overridden by the annotation.

    Returns:
        The items.
    """
NUMPY_DOCSTRING = """Find items.

    Second paragraph.

    Parameters
    ----------
    query : str
        The search query.
    """
SPHINX_DOCSTRING = """Find items.

    Second paragraph.

    :param str query: The search query.
    :returns: The items.
    """


def describe_with_docstring(docstring, **options):
    def find_items(query: str, limit: Annotated[int, "Maximum count"] = 1):
        pass

    find_items.__doc__ = docstring
    return apply_docstring_descriptions(LoadedFunctionTool(find_items, **options).describe_tool())


@pytest.mark.parametrize(
    "docstring", [GOOGLE_DOCSTRING, NUMPY_DOCSTRING, SPHINX_DOCSTRING], ids=["Google", "NumPy", "Sphinx"]
)
def test_parameter_descriptions_come_from_docstring(docstring):
    result = describe_with_docstring(docstring)
    assert result.keys() == {"description", "input_schema"}
    assert result["description"] == "Find items.\n\nSecond paragraph."
    properties = result["input_schema"]["properties"]
    assert [schema["description"] for schema in properties.values()] == ["The search query.", "Maximum count"]


def test_docstring_may_start_with_args_section():
    result = describe_with_docstring("\n    Args:\n        query: The search query.\n    ")
    assert result["input_schema"]["properties"]["query"]["description"] == "The search query."


def test_declared_description_and_schema_take_precedence():
    assert describe_with_docstring(GOOGLE_DOCSTRING, description="Declared")["description"] == "Declared"
    schema = {"type": "object", "properties": {"query": {}}}
    assert describe_with_docstring(GOOGLE_DOCSTRING, schema=schema)["input_schema"] == schema


@pytest.mark.parametrize(
    "docstring", ["Prose.\nOn two lines.", "Broken.\n\nArgs:\n    no colon", "x\n" * 50_000 + "x"], ids=len
)
def test_unparsable_docstring_becomes_description(docstring):
    assert describe_with_docstring(docstring)["description"] == docstring


@pytest.mark.parametrize("schema", [None, [], {"properties": []}, {"properties": {"query": 1}}])
def test_malformed_describe_response_returns_default_types(schema):
    result = apply_docstring_descriptions({"description": 1, "input_schema": schema, "docstring": SPHINX_DOCSTRING})
    assert result["description"] == ""
    assert isinstance(result["input_schema"], dict)


def test_non_dict_describe_response_returns_defaults():
    assert apply_docstring_descriptions([]) == {"description": "", "input_schema": {"type": "object"}}
