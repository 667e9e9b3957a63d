"""The `backspool` command, which is a program inside the package."""

import os
import signal
import sys

from backspool import _core


def main() -> None:
    program = os.path.join(os.path.dirname(_core.__file__), "bin", "backspool")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited.
    os.execv(program, ["backspool", *sys.argv[1:]])


if __name__ == "__main__":
    main()
