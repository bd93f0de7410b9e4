"""Finds or installs the program of a command, and lists what it needs in the sandbox. No program runs in the host.

    argv --prepare_program()--> Program --build_launch_spec()--> LaunchSpec

Modules:
    program           `Program` and the errors
    preparation       `prepare_program`
    search            finds an executable on `PATH`, and resolves pyenv's shims
    dependencies      follows symlinks, `#!` lines and ELF headers to the files that an executable needs
    layouts           the installation prefixes whose directories a program may read
    launcher_options  the supported options of `uvx` and `npx`
    uvx               converts a `uvx` command to a program in a cached venv
    npx               converts an `npx` command to a program in a cached `node_modules`
    npm_types         the inputs and the result of an npm installation
    npm_settings      the user's Node, npm and registry settings
    npm_installer     downloads npm packages, and runs their install scripts in the sandbox
"""

from toolrun_runtimes.programs.preparation import count_program_arguments, prepare_program
from toolrun_runtimes.programs.program import ConsentRequired, Program, ProgramUnavailable

__all__ = ["ConsentRequired", "Program", "ProgramUnavailable", "count_program_arguments", "prepare_program"]
