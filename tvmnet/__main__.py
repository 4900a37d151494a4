"""The `tvmnet` command, or the runtime's commands where only the runtime is installed."""

import sys

from runtime.errors import MISTAKE_STATUS
from tvmnet.installation import WITHOUT_COMPILER, has_compiler

if has_compiler():
    from compiler.cli import main
elif sys.argv[1:2] in (["build"], ["new"]):
    print(f"error: {WITHOUT_COMPILER}", file=sys.stderr)
    sys.exit(MISTAKE_STATUS)
else:
    from runtime.cli import main

sys.exit(main())
