"""Configuring the build beside made-up toolkits: new ones, old ones and broken ones."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from program import ROOT, metrics, run

PARTS = ["BINDINGS", "CUDA", "HIP", "MPI", "PARQUET", "XRT"]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """One for all, since finding the compiler is most of the time."""
    return tmp_path_factory.mktemp("build")


def configure(build, env, *more, **parts):
    switches = [f"-DBACKSPOOL_{part}={parts.get(part, 'OFF')}" for part in PARTS]
    command = [
        "cmake",
        "-S",
        ROOT,
        "-B",
        build,
        "-GNinja",
        "-DBACKSPOOL_TESTS=OFF",
        *switches,
        *more,
    ]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def commands_for(build, source):
    entries = json.loads((build / "compile_commands.json").read_text())
    return [entry["command"] for entry in entries if entry["file"].endswith(source)]


def write(name, text):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def recent_xrt(header=""):
    """As from 2.19 on. Returns the environment and the option that lead to it."""
    write("xrt/include/xrt/xrt_kernel.h", header)
    write("xrt/include/xrt/detail/version.h", "#define XRT_VERSION_CODE XRT_VERSION(2, 19)")
    library = write("xrt/lib64/libxrt_coreutil.a", "!<arch>\n")
    return {"XILINX_XRT": str(library.parents[1])}, f"-DUUID_LIBRARY={library}"


def test_a_recent_xrt_is_taken_from_its_variable(build):
    status, said = configure(build, *recent_xrt(), XRT="AUTO")
    assert status == 0, said
    assert "No emulated FPGA card" in said
    (command,) = commands_for(build, "xrt/plugin.cpp")
    assert str(Path("xrt/include").absolute()) in command


def test_a_broken_xrt_fails_only_a_build_that_asks_for_it(build):
    xrt = recent_xrt("#include <not_installed.h>")
    status, said = configure(build, *xrt, XRT="AUTO")
    assert status == 0, said
    assert not commands_for(build, "xrt/plugin.cpp")
    status, said = configure(build, *xrt, XRT="ON")
    assert status != 0
    assert "BACKSPOOL_XRT is ON" in said


def test_broken_compilers_and_wheels_are_left_out(build):
    hipcc = write("hipcc", "#!/bin/sh\necho no device library; exit 1")
    write("wheel/libparquet.so.2200", "")
    python = write("python", f"#!/bin/sh\necho {Path('wheel').absolute()}")
    env = {"CUDAHOSTCXX": str(hipcc), "BACKSPOOL_PYTHON": str(python)}
    more = [f"-DHIPCC={hipcc}", f"-DHIP_RUNTIME={hipcc}", "-DCMAKE_DISABLE_FIND_PACKAGE_Parquet=ON"]
    status, said = configure(build, env, *more, CUDA="AUTO", HIP="AUTO", PARQUET="AUTO")
    assert status == 0, said
    for words in ["No CUDA plug-in", "No HIP plug-in", "no device library", "No PARQUET plug-in"]:
        assert words in said


@pytest.mark.parametrize(("one_kernel", "count"), [("OFF", 2), ("ON", 6)])
def test_kernels_are_linked_together_or_alone(build, one_kernel, count):
    vitis = write("v++", '#!/bin/sh\nfor last; do :; done; echo "$@" > "$last"')
    more = [f"-DVITIS={vitis}", f"-DBACKSPOOL_FPGA_ONE_KERNEL={one_kernel}"]
    status, said = configure(build, *recent_xrt(), *more, XRT="ON")
    assert status == 0, said
    subprocess.run(["cmake", "--build", build, "--target", "xclbins"], check=True)
    links = {file.stem: file.read_text() for file in build.glob("*.xclbin")}
    assert [link.count(".xo ") for link in links.values()] == [6 // count] * count
    assert all(f" {name}.xo " in link for name, link in links.items())


def test_without_mpi_the_tests_say_what_to_install(build):
    status, said = configure(build, {"BACKSPOOL_PYTHON": sys.executable}, "-DBACKSPOOL_TESTS=ON")
    assert status == 0, said
    unbuilt = subprocess.run(
        ["ctest", "--test-dir", build, "-R", "^ops$"], capture_output=True, text=True
    )
    assert "install libopenmpi-dev" in unbuilt.stdout


@pytest.mark.parametrize(
    ("remark", "status"),
    [("all is well", 0), ("(C7510) wgmma.mma_async instructions are serialized due to", 1)],
)
def test_serialised_tensor_cores_fail_a_strict_build(remark, status):
    result = subprocess.run(
        [ROOT / "cmake/strict_nvcc.sh", "echo", remark], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (status, remark + "\n")


def test_the_demo_finds_its_text(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    run(
        "train",
        "configs/demo.yaml",
        out_dir=tmp_path / "out",
        max_iters=1,
        eval_iters=1,
        device="cpu",
    )
    assert metrics(tmp_path / "out", "loss")


def test_pips_error_names_every_package_of_the_build():
    script = (ROOT / "scripts/install_packages.sh").read_text()
    needed = re.search(r'\[build\]="([^"]*)"', script)[1].split()
    advice = re.search(r"apt-get install (.*?)\n\n", (ROOT / "pyproject.toml").read_text(), re.S)[1]
    assert advice.replace("\\\n", "").split() == [*needed, "python3-dev"]
