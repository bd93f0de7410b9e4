"""The checks of uv and the cache directory."""

from toolrun.doctor import installation_checks


def test_unwritable_cache_and_old_uv_fail(write_file, monkeypatch):
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(write_file("file", "") / "cache"))
    cache_result = installation_checks.check_cache()
    assert cache_result.status == "failed"
    assert "TOOLRUN_CACHE_DIR" in cache_result.remedy
    assert installation_checks.check_uv().status == "ok"
    old_uv = write_file("uv", "#!/bin/sh\necho uv 0.9.0")
    old_uv.chmod(0o700)
    monkeypatch.setattr("uv.find_uv_bin", lambda: str(old_uv))
    assert installation_checks.check_uv().detail == "0.9.0 is too old"
