"""What an `npx` command asks for, and the layout of the cache entry that holds the result.

ENTRY/installed.json    an `InstalledPackages`, written before any install script runs
ENTRY/project/          package.json and node_modules. Install scripts can write here, so the host never reads it
                        after they have run
"""

from msgspec import Struct

MANIFEST_NAME = "installed.json"
PROJECT_NAME = "project"


class PackageSpec(Struct, frozen=True):
    """One package of an `npx` command.

    Attributes:
        text: The argument for `npm install`. A path is absolute.
        name: The name of a package from the registry. Empty for a URL, a repository or a path.
        is_git: Whether `text` names a git repository.
    """

    text: str
    name: str = ""
    is_git: bool = False


class NodeInstallation(Struct, frozen=True):
    """The user's own Node and npm, which run outside the sandbox.

    Attributes:
        executable: The path of `node`.
        npm_script: The real path of `npm-cli.js`.
    """

    executable: str
    npm_script: str


class NpmRequest(Struct, frozen=True):
    """The inputs of one installation.

    Attributes:
        packages: What to install.
        node: What to install it with.
        registry: The URL that overrides the user's default registry, or an empty string.
        runs_scripts: Whether install scripts run.
        ignores_peers: Whether peer dependencies are ignored.
    """

    packages: tuple[PackageSpec, ...]
    node: NodeInstallation
    registry: str
    runs_scripts: bool
    ignores_peers: bool


class InstalledPackages(Struct, frozen=True):
    """The programs of an installation.

    Attributes:
        package_name: The name of a requested package.
        own_programs: The `bin` table of that package: the path of each of its programs, by name.
        program_names: The entries of `node_modules/.bin`, which include the programs of dependencies.
    """

    package_name: str
    own_programs: dict[str, str]
    program_names: list[str]
