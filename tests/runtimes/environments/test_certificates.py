"""The export of CA stores, and the values of the CA environment variables in a worker."""

import os
import ssl
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from support.servers import make_certificate
from toolrun import Executor, Policy
from toolrun_runtimes.environments import get_host_interpreter
from toolrun_runtimes.environments.certificates import CA_ENV_VARIABLES, expose_ca_stores, find_private_files

CERTIFICATE = b"-----BEGIN CERTIFICATE-----\nQUJD\n-----END CERTIFICATE-----\n"
FRAGMENTS = [
    CERTIFICATE,
    b"-----BEGIN CERTIFICATE-----\nVFJVTkNBVEVE\n",
    b"-----BEGIN PRIVATE KEY-----\nSECRET\n-----END PRIVATE KEY-----\n",
    b"-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n\nSECRET\n",
    b"-----BEGIN OPENSSH PRIVATE KEY-----\nSECRET\n-----END CERTIFICATE-----\n",
    b"# password: SECRET\n",
    b"\x30\x82\xffSECRET",
]


@pytest.fixture(autouse=True)
def clear_ca_variables(monkeypatch):
    for name in CA_ENV_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def get_worker_env(granted_paths=()):
    return expose_ca_stores(get_host_interpreter(), list(granted_paths))[0]


def count_certificates(path):
    return ssl.create_default_context(cafile=path).cert_store_stats()["x509_ca"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8))
def test_export_contains_all_certificates_and_no_other_data(empty_cache, tmp_path, monkeypatch, fragments):
    path = tmp_path / f"bundle-{'-'.join(str(FRAGMENTS.index(fragment)) for fragment in fragments)}"
    path.write_bytes(b"".join(fragments))
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    assert Path(get_worker_env()["SSL_CERT_FILE"]).read_bytes() == CERTIFICATE * fragments.count(CERTIFICATE)


@pytest.mark.parametrize(
    "transform_content",
    [
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: b"\xef\xbb\xbf" + content,
        lambda content: content.rstrip(),
        lambda content: "Soci\xe9t\xe9\n=======\n".encode("latin-1") + content,
    ],
    ids=["crlf", "bom", "no-final-newline", "title"],
)
def test_bundle_saved_by_an_editor_is_exported(project, monkeypatch, transform_content):
    certificate = make_certificate(project / "my ca.pem", "example.test")
    certificate.write_bytes(transform_content(certificate.read_bytes()))
    monkeypatch.setenv("SSL_CERT_FILE", "my ca.pem")
    assert count_certificates(get_worker_env()["SSL_CERT_FILE"]) == 1


def test_edited_store_is_exported_again(project, monkeypatch):
    (project / "ca.pem").write_bytes(CERTIFICATE)
    monkeypatch.setenv("SSL_CERT_DIR", f"{project}:{project}/missing")
    for count in (1, 2):
        (project / "ca.pem").write_bytes(CERTIFICATE * count)
        exported_directory, missing_directory = get_worker_env()["SSL_CERT_DIR"].split(":")
        assert Path(exported_directory, "ca.pem").read_bytes() == CERTIFICATE * count
        assert missing_directory == f"{project}/missing"


def test_unset_empty_and_granted_values_are_not_exported(project, monkeypatch):
    assert get_worker_env() == {}
    (project / "ca.pem").write_bytes(CERTIFICATE)
    monkeypatch.setenv("SSL_CERT_FILE", str(project / "ca.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", "")
    assert get_worker_env([str(project)]) == {"SSL_CERT_FILE": str(project / "ca.pem"), "SSL_CERT_DIR": ""}


def test_granted_directory_that_links_outside_the_grant_is_exported(project, write_file, monkeypatch):
    write_file("ca.pem", CERTIFICATE.decode())
    (project / "store").mkdir()
    (project / "store/0123abcd.0").symlink_to("../ca.pem")
    monkeypatch.setenv("SSL_CERT_DIR", "store")
    exported_directory = get_worker_env([f"{project}/store"])["SSL_CERT_DIR"]
    assert not Path(exported_directory).is_relative_to(project)
    assert Path(exported_directory, "0123abcd.0").read_bytes() == CERTIFICATE
    assert get_worker_env([f"{project}/store", f"{project}/ca.pem"])["SSL_CERT_DIR"] == f"{project}/store"


def test_default_directory_whose_link_chain_ends_at_a_key_is_exported(project, write_file):
    write_file("..2027/both.pem", (CERTIFICATE + FRAGMENTS[2]).decode())
    for link, target in {"..data": "..2027", "both.pem": "..data/both.pem", "0123abcd.0": "both.pem"}.items():
        (project / link).symlink_to(target)
    interpreter = replace(get_host_interpreter(), ca_stores=(("SSL_CERT_DIR", str(project)),))
    assert find_private_files([str(project)]).count(f"{project}/..2027/both.pem") == 1
    assert Path(expose_ca_stores(interpreter, [])[0]["SSL_CERT_DIR"], "0123abcd.0").read_bytes() == CERTIFICATE


def test_fifo_does_not_block_the_host(project, monkeypatch):
    os.mkfifo("ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    assert Path(get_worker_env()["SSL_CERT_FILE"]).read_bytes() == b""


def test_store_is_exported_when_the_cache_is_unusable(write_file, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(write_file("ca.pem", CERTIFICATE.decode())))
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(write_file("not-a-directory", "")))
    assert Path(get_worker_env()["SSL_CERT_FILE"]).read_bytes() == CERTIFICATE


def test_policy_value_overrides_the_host_and_a_grant_by_name_gets_the_export(write_file, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(write_file("ca.pem", CERTIFICATE.decode())))
    write_file("tools.py", "import os\ndef get_ca_file(): return os.environ['SSL_CERT_FILE']")
    expected_values = [({"SSL_CERT_FILE": "/other.pem"}, "/other.pem")]
    expected_values.append((["SSL_CERT_FILE"], get_worker_env()["SSL_CERT_FILE"]))
    for env, expected in expected_values:
        with Executor(policy=Policy(env=env)) as executor:
            assert executor.run("get_ca_file") == expected
