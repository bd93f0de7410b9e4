"""Installs packages into a new venv. This package is imported only if a venv is missing from the cache.

uv has network access and the user's credentials, and runs no package code. Package code (a source build) runs in the
sandbox, which has neither.

Modules:
    install        resolves the requirements, builds missing wheels, and installs only wheels
    versions       applies the project's lock file and version settings
    uv             runs uv with an interpreter that blocks builds
    processes      runs uv or npm, and ends it with the installation
    progress       shows the progress on the terminal
    source_builds  copies a package's source, builds a wheel from it in the sandbox, and validates the wheel
    scripts        the scripts that run in the sandbox
"""
