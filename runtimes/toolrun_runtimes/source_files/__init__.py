"""The runtime for tools in plain Python files. It analyzes source code statically and never executes it.

source_reduction   shrinks the data literals of a large file, to bound the parser's memory
ast_parsing        bounded reading and parsing, AST queries, import statements
declared_metadata  the name, description and function that a decorator, a call or a class declares
candidates         the top-level names of a file that could be tools
toolkits           the classes whose methods are tools
tool_lists         the lists, dicts and toolsets that select tools
skipped_tools      explains why a marked object is not a tool
deferred_approvals finds the approvals in code that does not run on import
scanner            selects a file's tools from its candidates; the scan cache
signatures         rebuilds a tool's signature from its AST
import_graph       resolves imports to project files, and names the modules
listed_packages    finds the packages whose modules a tool lists
project_package    finds what a project's modules need besides each other
tool               `SourceFileTool`, which is all that listing needs
mutability         which values are mutable, and which expressions only read them
symbols            the symbol table of one module
state_analysis     finds the tools that share mutable state
statelessness      proves that a file keeps no state, so that it may have replicas
grouper            decides which tools share a worker
tool_group         builds the `LaunchSpec` of a group
"""
