"""Paths and class names beyond ASCII, where the locale knows no others, as in many containers and batch jobs."""

import os
import sys


def restart_in_utf8() -> None:
    """Python chooses its encoding for paths and output as it starts. So a command calls this before all else."""
    if sys.getfilesystemencoding() == "ascii" and "utf8" not in sys._xoptions:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
