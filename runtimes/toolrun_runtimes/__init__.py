"""Runtimes convert a tool's files to a `LaunchSpec` that a worker can load. They run in the host and run no tool code.

Runtimes:
    source_files    functions and classes in Python source files
    packages        Python and binary tool packages
    host_functions  functions that the host registers, and modules that are installed in its environment
    commands        the tool behind `Executor.run_command`
    inline_code     the tool behind `Executor.run_code`
    script          the tool behind `toolrun exec`

Shared modules:
    base            the interface that each runtime implements
    launch          the options, the result and the error of preparing a tool group to run
    programs        finds or installs the program of a command
    environments    requirements, interpreter selection and venvs
    build_cache     cache directories that are built once and shared between processes
    shared_cache    a read-only cache that serves all users
    directories     the cache, configuration and data directories
    file_io         bounded reads of untrusted files, atomic writes and tree deletion
    formatting      text decoding, escaping and logging
    graphs          graph traversal
    ip_addresses    classification of IP addresses
"""
