"""A worker can read its interpreter and the host's CA certificates, but not base `site-packages` or private keys."""

import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from support.servers import make_certificate, run_web_server
from support.snippets import HAS_NAMESPACES, SNIPPET_TOOL_SOURCE, SnippetRunner
from toolrun import Executor, Policy, ToolError
from toolrun_runtimes.environments import interpreters
from toolrun_runtimes.environments.certificates import CA_ENV_VARIABLES
from toolrun_runtimes.environments.interpreters import get_host_python

# A child process bypasses the worker's Python-level hooks, so the result depends only on the kernel.
READ_FILES = "result = subprocess.run(['cat', *paths], capture_output=True, text=True).stdout"
FETCH_WITH_URLLIB = "import urllib.request; result = urllib.request.urlopen(url).status"
FETCH_WITH_REQUESTS = "import requests; result = requests.get(url).status_code"


@pytest.fixture(scope="module")
def relocated_python(tmp_path_factory):
    """A copy of the host's base interpreter, whose `site-packages` has only a canary module."""
    python, prefix = get_host_python(), tmp_path_factory.mktemp("prefix")
    (prefix / "bin").mkdir()
    executable = Path(shutil.copy(python.executable, prefix / "bin"))
    stdlib_copy = prefix / Path(python.stdlib_directory).parent.name / python.abi_name
    ignore_unused = shutil.ignore_patterns("site-packages", "test", "idlelib", "config-*", "*.opt-?.pyc")
    shutil.copytree(python.stdlib_directory, stdlib_copy, ignore=ignore_unused)
    for shared_library in Path(python.stdlib_directory).parent.glob("*.so*"):
        (stdlib_copy.parent / shared_library.name).symlink_to(shared_library)
    site_packages = Path(interpreters.inspect_python(str(executable)).site_packages[0])
    site_packages.mkdir(parents=True)
    (site_packages / "canary.py").write_text("def get_secret(): return 'secret'\n")
    return executable, site_packages


def test_base_site_packages_requires_a_grant(relocated_python, write_file):
    executable, site_packages = relocated_python
    canary = str(site_packages / "canary.py")
    with Executor(write_file("tools.py", SNIPPET_TOOL_SOURCE), python=str(executable)) as executor:
        runner = SnippetRunner(executor)
        assert runner("import ssl, sqlite3; result = sys.base_prefix") == str(executable.parent.parent)
        assert runner(READ_FILES, paths=[canary]) == ""
        with pytest.raises(ToolError, match=f"--allow-read {canary}"):
            runner("open(path)", path=canary)
        assert runner("result = subprocess.run(['touch', path]).returncode", path=f"{site_packages}/new") == 1
        if HAS_NAMESPACES:
            with pytest.raises(ToolError):
                runner("os.listdir(path)", path=str(site_packages))
    for grant in (canary, site_packages, executable.parent.parent):
        with Executor("tools.py", python=str(executable), policy=Policy(read=[grant])) as executor:
            assert "secret" in SnippetRunner(executor)(READ_FILES, paths=[canary])


def test_host_installed_in_base_site_packages_shares_it_only_with_registered_functions(relocated_python, write_file):
    executable, site_packages = relocated_python
    for module in (msgspec, sys.modules["toolrun_worker"]):
        shutil.copytree(module.__path__[0], site_packages / module.__name__)
    write_file("tools.py", SNIPPET_TOOL_SOURCE)
    program = """if True:
        import canary, toolrun
        registry = toolrun.ToolRegistry()
        registry.register_function("get_secret", canary.get_secret)
        with toolrun.Executor(resolver=toolrun.ToolResolver(registry=registry)) as executor:
            source = f"result = libc.open({canary.__file__!r}.encode(), 0) >= 0"
            print(executor.run("get_secret"), executor.run("attempt", {"source": source, "names": {}}))
    """
    # This puts the rest of toolrun and its dependencies on `sys.path`, after the two copied packages.
    (site_packages / "host.pth").write_text(
        "\n".join(path for path in sys.path if not path.startswith(sys.base_prefix))
    )
    assert subprocess.check_output([executable, "-Bc", program], text=True) == "secret False\n"


@pytest.fixture
def custom_ca_store(tmp_path, monkeypatch):
    """A CA directory with a certificate, its key, a file with both, and the hash symlink that OpenSSL looks up."""
    for name in CA_ENV_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    directory = tmp_path / "custom_ca"
    directory.mkdir()
    certificate = make_certificate(directory / "ca.pem", "localhost")
    key = certificate.with_suffix(".key")
    (directory / "combined.pem").write_text(key.read_text() + certificate.read_text())
    subprocess.run(["openssl", "pkey", "-in", key, "-outform", "DER", "-out", directory / "key.der"], check=True)
    subject_hash = subprocess.check_output(["openssl", "x509", "-hash", "-noout", "-in", certificate], text=True)
    (directory / f"{subject_hash.strip()}.0").symlink_to("combined.pem")
    return directory


def assert_only_certificates_are_readable(runner, directory):
    source = """
    import glob
    stores = [os.environ[name] for name in variables if name in os.environ]
    paths += stores + [path for store in stores for path in glob.glob(store + "/*")]
    result = subprocess.run(["cat", *paths], capture_output=True).stdout
    """
    content = runner(source, variables=CA_ENV_VARIABLES, paths=list(map(str, directory.iterdir())))
    assert b"BEGIN CERTIFICATE" in content
    assert b"PRIVATE KEY" not in content
    assert (directory / "key.der").read_bytes() not in content


@pytest.mark.parametrize(
    ("variable", "file_name", "source"),
    [
        ("SSL_CERT_FILE", "combined.pem", FETCH_WITH_URLLIB),
        ("SSL_CERT_DIR", "", FETCH_WITH_URLLIB),
        ("REQUESTS_CA_BUNDLE", "combined.pem", FETCH_WITH_REQUESTS),
    ],
    ids=CA_ENV_VARIABLES,
)
def test_host_ca_variable_applies_without_exposing_keys(
    create_sandbox, custom_ca_store, monkeypatch, variable, file_name, source
):
    with run_web_server(custom_ca_store / "ca.pem") as server:
        url = f"https://localhost:{server.port}/"
        with pytest.raises(ToolError, match="CERTIFICATE_VERIFY_FAILED"):
            create_sandbox(venv=sys.prefix, network=True)(source, url=url)
        monkeypatch.setenv(variable, str(custom_ca_store / file_name))
        runner = create_sandbox(venv=sys.prefix, network=True)
        assert runner(source, url=url) == 200
    assert_only_certificates_are_readable(runner, custom_ca_store)


def test_keys_in_the_interpreters_default_store_are_hidden(create_sandbox, custom_ca_store, monkeypatch):
    ca_stores = (("SSL_CERT_FILE", str(custom_ca_store / "ca.pem")), ("SSL_CERT_DIR", str(custom_ca_store)))
    python = msgspec.structs.replace(get_host_python(), ca_stores=ca_stores)
    monkeypatch.setattr(interpreters, "get_host_python", lambda: python)
    runner = create_sandbox(network=True)
    assert runner(READ_FILES, paths=[str(custom_ca_store / "ca.pem")]) == (custom_ca_store / "ca.pem").read_text()
    assert_only_certificates_are_readable(runner, custom_ca_store)
    # The hash symlink points to a hidden file, so the worker must get the certificate from an exported store.
    with run_web_server(custom_ca_store / "ca.pem") as server:
        assert runner(FETCH_WITH_URLLIB, url=f"https://localhost:{server.port}/") == 200
    # Each change is made while a preforked worker exists.
    key = (custom_ca_store / "ca.key").read_text()
    (custom_ca_store / "added.key").write_text(key)
    assert_only_certificates_are_readable(create_sandbox(network=True), custom_ca_store)
    with open(custom_ca_store / "ca.pem", "a") as certificate_file:
        certificate_file.write(key)
    assert_only_certificates_are_readable(create_sandbox(network=True), custom_ca_store)
    assert create_sandbox(network=True)("time.sleep(0.1); result = True")
    (custom_ca_store.parent / "rotated.key").write_text(key)
    (custom_ca_store.parent / "rotated.key").rename(custom_ca_store / "added.key")
    assert_only_certificates_are_readable(create_sandbox(network=True), custom_ca_store)


def test_interpreter_inside_a_write_grant_stays_read_only(relocated_python, write_file):
    if not HAS_NAMESPACES:
        pytest.skip("Landlock cannot restrict a path inside a grant")
    executable, _ = relocated_python
    policy = Policy(write=[executable.parent.parent])
    with Executor(write_file("tools.py", SNIPPET_TOOL_SOURCE), python=str(executable), policy=policy) as executor:
        source = "result = os.access(sys.base_prefix, os.W_OK), os.access(os.__file__, os.W_OK)"
        assert SnippetRunner(executor)(source) == [True, False]
