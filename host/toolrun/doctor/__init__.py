"""`toolrun doctor`: checks the installation, and tests each sandbox guarantee on this machine.

report                 `run_checks`, and the report of the available kernel mechanisms
check_result           `CheckResult`: one line of the report
installation_checks    uv, the cache, the grants file and tool loading
sandbox_checks         the checks for each guarantee
secret_checks          the checks that a tool can use a secret but cannot read it
sandbox_fixture        the temporary files, processes and executors that those checks use
probes/tools.py        the tools that those checks run in workers
"""
