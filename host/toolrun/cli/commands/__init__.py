"""One module per command, named as the user types it.

The module's docstring is the command's description in `--help`. `configure_parser(parser)` adds its arguments, and
`run_command(options)` returns its exit code, or -N to die by signal N. A command that passes arguments on also defines
`parse_arguments(parser, argv)`, which returns `options`.
"""

# The summary of each command in `toolrun --help`.
COMMANDS = {
    "run": "call a tool (the word `run` is optional)",
    "exec": "run a Python script in the sandbox",
    "sandbox": "run any command in the sandbox",
    "list": "list tools without installing or running them",
    "serve": "serve tools to an MCP client",
    "prepare": "build the environments of the tools in advance",
    "info": "show a tool's schema, source, requirements and grants",
    "discover": "show the tool sources in lookup order, with their tools",
    "validate": "check that the tools in an agents.yaml resolve",
    "grant": "store permissions for a tool, or list the stored grants",
    "revoke": "delete a stored grant",
    "search": "search tools by name, description and tags",
    "new": "create a package from a template",
    "pack": "build a package's bundle for a registry",
    "publish": "upload a package to a registry",
    "cache": "show disk usage, prune the cache or remove a tool's home",
    "doctor": "test the sandbox on this machine, and check the installation",
}
