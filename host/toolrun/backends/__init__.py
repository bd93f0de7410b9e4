"""Back ends that run the code of an agent framework in a workspace. Each module is named after its framework.

Importing this package imports no framework. The files in `scripts` run in the sandbox, and are never imported.
"""
