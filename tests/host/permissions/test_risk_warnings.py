"""The permissions that are marked `DANGER`."""

import os

import pytest

from toolrun.permissions.permission import Permission
from toolrun.permissions.risk_warnings import get_risk_warning


@pytest.mark.parametrize(
    ("kind", "safe_targets", "dangerous_targets"),
    [
        ("read", "data data/a.txt tools.py", ". .. / .env data/.ssh ../elsewhere"),
        ("write", "out report.csv", ". data tools.py conftest.py .git/hooks"),
        ("env", "WEATHER_KEY TZ", "AWS_SECRET_ACCESS_KEY GITHUB_TOKEN PGPASSWORD SSH_AUTH_SOCK"),
        (
            "network",
            "api.example.com *.example.org:443 local.example.com",
            "all * *:443 *.com localhost:80 a.localhost db 10.0.0.1 [::1]:80 db.internal \u0430pple.com",
        ),
    ],
)
def test_only_dangerous_permissions_have_risk_warning(tools_file, kind, safe_targets, dangerous_targets):
    def is_dangerous(target):
        return get_risk_warning(Permission(kind, os.path.abspath(target) if kind in ("read", "write") else target))

    assert list(filter(is_dangerous, f"{safe_targets} {dangerous_targets}".split())) == dangerous_targets.split()
