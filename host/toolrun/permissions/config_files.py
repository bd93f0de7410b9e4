"""Reads a policy file or an env file. The path may be a pipe, as in `--env-file <(vault ...)`."""

from toolrun.errors import InvalidPolicy
from toolrun_runtimes.formatting import decode_text

_MAX_FILE_BYTES = 2**20


def read_config_file(path: str, file_description: str) -> str:
    """Return the decoded file with `\\n` line endings. `file_description` names the file in error messages."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidPolicy(f"Cannot read the {file_description} {path}: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise InvalidPolicy(f"The {file_description} {path} exceeds the size limit of 1 MiB.")
    try:
        text = decode_text(data, "strict")
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise InvalidPolicy(f"{path}, line {line_number}: invalid UTF-8. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
