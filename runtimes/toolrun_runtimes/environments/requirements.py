"""What a tool asks to have installed. It is a request: `prepare_environment` decides what it gets."""

from collections.abc import Iterable

from msgspec import Struct


class Requirement(Struct, frozen=True):
    # Normalised. Empty for a URL or a path that does not say which package it holds.
    name: str
    # In PEP 508 form as we wrote it, never as the file had it. Without a name, it is the URL.
    pep508_string: str
    # Such as "requirements.txt, line 3".
    origin: str
    # Set if it does not come from an index.
    url: str = ""
    hashes: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()

    def __str__(self) -> str:
        return append_hash_options(self.pep508_string, self.hashes)


def append_hash_options(line: str, hashes: Iterable[str]) -> str:
    return " --hash=".join((line, *hashes))


class RequirementSet(Struct, frozen=True):
    """`Needs()` asks for nothing. `str(needs)` is the same for equal requests, wherever declared."""

    requirements: tuple[Requirement, ...] = ()
    constraints: tuple[Requirement, ...] = ()
    # Version specifiers, such as ">=3.11,<4". Empty for any Python.
    requires_python: str = ""
    # The files that declared all this.
    source_paths: tuple[str, ...] = ()
    # Lines that tried to steer the installer, such as "--index-url (requirements.txt, line 1)".
    ignored_options: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = {str(requirement) for requirement in self.requirements}
        lines.update(f"constraint {constraint}" for constraint in self.constraints)
        lines.update(f"python {specifier}" for specifier in self.requires_python.split(",") if specifier)
        return "\n".join(sorted(lines))


def merge_requirement_sets(requirement_sets: Iterable[RequirementSet]) -> RequirementSet:
    """The request that is met when all of these are."""
    every = list(dict.fromkeys(requirement_sets))
    return RequirementSet(
        tuple(dict.fromkeys(item for needs in every for item in needs.requirements)),
        tuple(dict.fromkeys(item for needs in every for item in needs.constraints)),
        ",".join(dict.fromkeys(needs.requires_python for needs in every if needs.requires_python)),
        tuple(dict.fromkeys(item for needs in every for item in needs.source_paths)),
        tuple(dict.fromkeys(item for needs in every for item in needs.ignored_options)),
    )
