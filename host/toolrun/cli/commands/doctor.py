"""Test each sandbox guarantee on this machine, and check uv, the cache and your tools.

Each tool's requirements are installed, and the tool is imported in its sandbox but not called.
The exit code is 1 if any check is marked `failed`.
"""

import argparse

from toolrun.cli.options import add_execution_options, add_source_options, create_executor
from toolrun.cli.output import print_error, print_json, print_labeled, print_stdout
from toolrun.doctor.check_result import CheckResult
from toolrun.supervisor.platform_support import build_unsupported_platform_error, is_platform_supported

# For a section whose `--json` key is not its heading.
_HEADINGS = {"promises": "Guarantees"}
_NAME_WIDTH = 26


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun doctor`."""
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_source_options(parser)
    add_execution_options(parser)


def run_command(options: argparse.Namespace) -> int:
    """Run the checks and print their results. Return 1 if any check failed."""
    if not is_platform_supported():
        raise build_unsupported_platform_error()
    # Imported after the platform check, because it imports Linux-only modules.
    from toolrun.doctor.report import run_checks

    report: dict[str, list[CheckResult]] = {}
    with create_executor(options) as executor:
        for section, check_result in run_checks(executor, print_error):
            if not options.json:
                _print_check_result(check_result, heading="" if section in report else section)
            report.setdefault(section, []).append(check_result)
    is_healthy = all(
        check_result.status != "failed" for check_results in report.values() for check_result in check_results
    )
    if options.json:
        print_json({"ok": is_healthy, **report}, indent=2)
    return 0 if is_healthy else 1


def _print_check_result(check_result: CheckResult, heading: str) -> None:
    if heading:
        print_stdout(_HEADINGS.get(heading) or heading.capitalize())
    label = f"  {check_result.status:<7}{check_result.name:<{_NAME_WIDTH}} "
    suggestion = f"\nRemedy: {check_result.remedy}" if check_result.remedy else ""
    print_labeled(label, check_result.detail + suggestion)
