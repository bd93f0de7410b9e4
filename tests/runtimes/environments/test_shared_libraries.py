"""Discovery of the libraries that an interpreter links against."""

import shutil
import subprocess

import pytest

from toolrun_runtimes.environments.shared_libraries import find_bundled_libraries


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_only_linked_libraries_are_found(project, write_file):
    write_file("empty.c", "int main(void) { return 0; }")
    for directory in ("bin", "lib/modules"):
        (project / directory).mkdir(parents=True)

    def link_binary(output_path, *options):
        subprocess.run(["cc", "empty.c", "-o", output_path, "-Llib", "-Wl,--no-as-needed", *options], check=True)

    link_binary("lib/libunrelated.so", "-shared")
    link_binary("lib/libleaf.so", "-shared")
    link_binary("lib/libmiddle.so", "-shared", "-lleaf", "-Wl,-rpath,$ORIGIN")
    link_binary("lib/modules/module.so", "-shared", "-lmiddle", "-Wl,-rpath,$ORIGIN/..")
    link_binary("bin/python", "-Wl,-rpath,$ORIGIN/../lib")
    library_paths = find_bundled_libraries(f"{project}/bin/python", [f"{project}/lib/modules"])
    assert library_paths == [f"{project}/lib/libleaf.so", f"{project}/lib/libmiddle.so"]
