import subprocess
from pathlib import Path

import pytest

from draftline_kernels import native
from tests.support.programs import find_program

NATIVE = Path(native.__file__).parent


@pytest.mark.slow
def test_the_neon_variant_agrees_with_the_portable_one_under_emulation(tmp_path):
    how = "Install Debian's gcc-aarch64-linux-gnu and qemu-user."
    compiler = [find_program("aarch64-linux-gnu-gcc", how), "-O3", "-ffp-contract=off", "-DWIDTH=4", f"-I{NATIVE}"]
    emulator = find_program("qemu-aarch64", how)
    for name, flags in {"neon": ["-DUSE_NEON"], "portable4": []}.items():
        command = [*compiler, *flags, f"-DVARIANT={name}", "-c", NATIVE / "variant.c", "-o", f"{name}.o"]
        subprocess.run(command, cwd=tmp_path, check=True)
    sources = [Path(__file__).with_name("neon_check.c"), NATIVE / "threads.c", "neon.o", "portable4.o"]
    subprocess.run([*compiler, "-static", *sources, "-lm", "-o", "check"], cwd=tmp_path, check=True)

    result = subprocess.run([emulator, tmp_path / "check"], capture_output=True, text=True)
    assert (result.returncode, result.stdout.startswith("0 of ")) == (0, True), result.stdout
