"""Runs scripts/check_NAME.sh, unless it has passed on the same inputs.

A pass writes the digest of the inputs to .ci/passed/NAME. Once that is committed, every machine
skips the check. Without the file, it runs.
"""

import hashlib
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

# What decides where things are installed, what they link to, and how they find each other there.
# What the installed program then does is left to the tests.
PACKAGING = [
    "CMakeLists.txt",
    "cmake/**/*",
    "scripts/install_packages.sh",
    "framework/core/plugins.cpp",
    "runs/settings/config_file.cpp",
]
INPUTS = {
    "install": [
        *PACKAGING,
        "configs/demo.yaml",
        "include/*",
        "experiments/backprop/*",
        "experiments/finetune/*",
    ],
    "wheel": [
        *PACKAGING,
        "pyproject.toml",
        ".ci/oracle*.txt",
        "python/**/*",
        "experiments/pirate.py",
        "tests/python/test_beside.py",
    ],
    "old_cuda": [
        "cmake/strict_nvcc.sh",
        "framework/backends/gpu/cuda/flash_*.cu",
        "framework/backends/gpu/cuda/fused_*.cu",
    ],
}


def add_file(file: Path, files: set[Path]) -> None:
    """A CUDA file brings all that it includes."""
    if file in files or not file.is_file() or file.suffix == ".pyc":
        return
    files.add(file)
    if file.is_relative_to(ROOT / "framework") and file.suffix != ".cpp":
        for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
            add_file(ROOT / name, files)


def digest_of(patterns: list[str]) -> str:
    files: set[Path] = set()
    for pattern in patterns:
        found = list(ROOT.glob(pattern))
        if not found:
            sys.exit(f"{pattern} matches no file; correct it in .ci/if_changed.py")
        for file in found:
            add_file(file, files)
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(f"{file.relative_to(ROOT)}\0".encode() + file.read_bytes())
    return digest.hexdigest() + "\n"


def main() -> None:
    name = sys.argv[1]
    script = f"scripts/check_{name}.sh"
    digest = digest_of([script, *INPUTS[name]])
    record = ROOT / ".ci/passed" / name
    if record.exists() and record.read_text() == digest:
        print(f"Skipped: {script} has passed on these inputs.")
        return
    if status := subprocess.run([ROOT / script]).returncode:
        sys.exit(status)
    record.parent.mkdir(exist_ok=True)
    record.write_text(digest)
    print(f"Commit .ci/passed/{name} to skip this check until its inputs change.")


if __name__ == "__main__":
    main()
