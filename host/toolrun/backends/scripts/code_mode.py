"""Runs `_code` as the body of an `async def` function, with `_inputs` as variables, and gives its return value."""


def _create_coroutine(code, inputs):
    import ast
    import linecache

    namespace = globals()
    namespace.update({name: value.call_async for name, value in namespace.items() if hasattr(value, "call_async")})
    namespace.update(inputs)
    linecache.cache["<code mode>"] = (len(code), None, code.splitlines(keepends=True), "<code mode>")
    body = ast.parse(code, "<code mode>").body
    if body and isinstance(body[-1], ast.Expr):
        body[-1] = ast.copy_location(ast.Return(body[-1].value), body[-1])
    # A variable stays global if a function declares it so. The other inputs are parameters, which the code can assign.
    global_names = {
        name
        for statement in body
        for node in ast.walk(statement)
        if isinstance(node, ast.Global)
        for name in node.names
    }
    parameters = {name: value for name, value in inputs.items() if name.isidentifier() and name not in global_names}
    declaration = f"global {', '.join(global_names)}" if global_names else "pass"
    tree = ast.parse(f"async def _run_code({', '.join(parameters)}): {declaration}")
    tree.body[0].body += body
    exec(compile(tree, "<code mode>", "exec"), namespace)
    return namespace["_run_code"](**parameters)


await _create_coroutine(_code, _inputs)
