"""Defines a function for each of `_tool_names`, and assigns `_variables`. `backends.smolagents` has the host's side."""


def _define_names(namespace, tool_names, variables):
    import io
    import math
    import pickle
    import sys

    call_agent_tool = namespace["_call_agent_tool"]

    class HostObject:
        def __init__(self, index, type_name):
            self._host_index, self._type_name = index, type_name

        def __repr__(self):
            return f"<{self._type_name} in the host, which the code can only pass to a tool>"

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, persistent_id):
            return load_object(*persistent_id)

    def load_object(kind, content):
        return content if kind == "value" else HostObject(*content)

    def import_value(data, fallback):
        try:
            return Unpickler(io.BytesIO(data)).load()
        except Exception:
            return load_object(*fallback)

    def is_instance(value, module_name, class_name):
        return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))

    def export_value(value):
        if isinstance(value, dict):
            return {key: export_value(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [export_value(member) for member in value]
        # The class is defined again for each task of the agent.
        if type(value).__qualname__ == HostObject.__qualname__:
            return {"__toolrun_reference__": value._host_index}
        file = io.BytesIO()
        if is_instance(value, "PIL.Image", "Image"):
            (value if value.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else value.convert("RGB")).save(file, "PNG")
        elif is_instance(value, "matplotlib.figure", "Figure"):
            value.savefig(file, format="png")
        else:
            return value
        return {"__toolrun_image__": file.getvalue()}

    def create_function(name):
        def call_tool(*args, **kwargs):
            result = call_agent_tool(name, export_value(args), export_value(kwargs))
            if name == "final_answer":
                # `except Exception` does not catch this.
                raise SystemExit
            return import_value(*result)

        call_tool.__name__ = call_tool.__qualname__ = name
        return call_tool

    # smolagents' own interpreter offers these without an import.
    trigonometric_names = ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "degrees", "radians")
    for name in ("ceil", "floor", "log", "exp", "sqrt", *trigonometric_names):
        namespace.setdefault(name, getattr(math, name))
    namespace.update({name: import_value(*value) for name, value in variables.items()})
    namespace.update({name: create_function(name) for name in tool_names})


_define_names(globals(), _tool_names, _variables)
del _define_names, _tool_names, _variables
