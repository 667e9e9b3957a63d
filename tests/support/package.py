"""The Python package that was built with the program, or else the one on PYTHONPATH."""

import importlib.util
import os
import subprocess
import sys
import sysconfig

import pytest
from program import PROGRAM

BUILT = PROGRAM.parent / "python"
if (BUILT / f"backspool/_core{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
    sys.path.insert(0, str(BUILT))
    os.environ["PYTHONPATH"] = str(BUILT)
elif importlib.util.find_spec("backspool") is None:
    pytest.skip("this build has no package for this Python", allow_module_level=True)

backspool = importlib.import_module("backspool")


def start_python(code, **keys):
    keys = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | keys
    return subprocess.Popen([sys.executable, "-c", code], **keys)


def python(code):
    """What a script prints, in a process of its own."""
    process = start_python(code)
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out
