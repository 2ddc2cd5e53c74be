"""`python -m compiled_attn` runs a program after `install()`, and without one prints a report."""

import sys

from compiled_attn.adoption.runner import run
from compiled_attn.diagnostics.bug_report import report

if __name__ == "__main__":
    if sys.argv[1:] == ["--benchmark"]:
        from compiled_attn.diagnostics.benchmark import benchmark

        sys.exit(benchmark())
    elif sys.argv[1:2] == ["--benchmark"]:
        sys.exit("compiled_attn: --benchmark takes no arguments")
    elif sys.argv[1:]:
        run(sys.argv[1:])
    else:
        sys.exit(report())
