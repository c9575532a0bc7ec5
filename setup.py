"""Builds the C kernels. All other packaging is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("kernels/draftline_kernels")
NATIVE = KERNELS / "native"

# Contraction is off so that only explicit fused multiply-adds fuse: a row's result must not depend
# on which copy of a loop the compiler made for its batch size.
FLAGS = ["-std=gnu11", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-Wno-psabi"]

# variant.c is compiled once for each entry. The portable ones let any CPU test every width.
# The two wide ones are only for that, so they are built for a quick install and not for speed.
VARIANTS = {
    "portable4": ["-O3", "-DWIDTH=4"],
    "portable8": ["-O1", "-DWIDTH=8", "-DUNROLL="],
    "portable16": ["-O1", "-DWIDTH=16", "-DUNROLL="],
}
if platform.machine().lower() in ("x86_64", "amd64"):
    VARIANTS["avx512"] = ["-O3", "-DWIDTH=16", "-DUSE_AVX512", "-mavx512bw", "-mfma"]
    VARIANTS["avx2"] = ["-O3", "-DWIDTH=8", "-DUSE_AVX2", "-mavx2", "-mfma", "-mf16c"]
elif platform.machine().lower() in ("aarch64", "arm64"):
    VARIANTS["neon"] = ["-O3", "-DWIDTH=4", "-DUSE_NEON"]


class BuildVariants(build_ext):
    def build_extension(self, ext: Extension) -> None:
        ext.extra_objects = [
            compiled
            for name, flags in VARIANTS.items()
            for compiled in self.compiler.compile(
                [str(NATIVE / "variant.c")],
                output_dir=str(Path(self.build_temp) / name),
                extra_postargs=[*FLAGS, *flags, f"-DVARIANT={name}"],
            )
        ]
        super().build_extension(ext)


setup(
    ext_modules=[
        Extension(
            "draftline_kernels.native._cpu",
            sources=[str(NATIVE / "module.c"), str(NATIVE / "threads.c")],
            depends=[str(path) for path in KERNELS.rglob("*.[ch]")],
            extra_compile_args=FLAGS,
            libraries=["m", "dl"],
            py_limited_api=True,
            optional=True,  # without a compiler the torch references run instead
        )
    ],
    cmdclass={"build_ext": BuildVariants},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
