"""The runtime for tools that use the host's installed packages: registered functions and installed modules.

A *project module* is a module that the host can import from outside the standard library and its site directories.

    functions            registered functions, grouped by their module and by the state that they capture
    captured_state       finds the mutable state that a registered function can reach
    function_proof       proves that a registered function is stateless
    serialization        pickles registered functions for a worker
    annotations          sends annotations that only the worker can resolve
    lazy_imports         sends lazy imports without resolving them
    installed_modules    tools in installed packages
    host_environment     locates the host's packages and project modules, and builds the `LaunchSpec`
    project_modules      collects the project modules that a worker imports
    code_export          exports these tools to a cluster node
"""
