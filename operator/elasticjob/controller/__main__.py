"""Starts the operator, as `elasticjob-operator` and as `python -m elasticjob.controller`."""

import sys
from importlib import util


def start() -> None:
    """Runs the operator, or exits with advice if the package was installed without its `operator` extra."""
    if util.find_spec("kopf") is None:
        sys.exit("error: the operator needs this package's extra `operator`; run: pip install 'elasticjob[operator]'")
    from elasticjob.controller.main import main

    main()


if __name__ == "__main__":
    start()
