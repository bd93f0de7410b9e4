"""Scripts that run in the sandbox, on the tool's interpreter (Python 3.10 or later). The host never imports them.

Modules:
    call_backend  calls a PEP 517 hook
"""
