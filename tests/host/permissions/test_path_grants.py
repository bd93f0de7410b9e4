"""The resolution of granted paths when a worker starts."""

import pytest

from toolrun import Executor, InvalidPolicy
from toolrun.permissions import stored_grants


def test_symlink_created_after_stored_grant_is_checked_is_refused(tools_file, run_toolrun, tmp_path, monkeypatch):
    for name in ("shared", "private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    run_toolrun("grant", "cat", "--allow-read", tmp_path / "shared")
    apply_stored_grants = stored_grants.apply_stored_grants

    def apply_and_replace_directory(*args, **kwargs):
        applied_grants = apply_stored_grants(*args, **kwargs)
        (tmp_path / "shared").rename(tmp_path / "moved")
        (tmp_path / "shared").symlink_to(tmp_path / "private")
        return applied_grants

    monkeypatch.setattr(stored_grants, "apply_stored_grants", apply_and_replace_directory)
    with Executor() as executor, pytest.raises(InvalidPolicy, match="replaced by a symlink"):
        executor.run("cat", {"path": str(tmp_path / "shared/a.txt")})
