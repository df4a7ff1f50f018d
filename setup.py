"""Translates each .pyx file once, then compiles each kernel once per instruction set."""

import os
import sysconfig
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

PACKAGE = "fastadafactor._native"
GENERATED = Path("build/generated")
SHARED_UTILITY = "_cyutility"
# These do no arithmetic on elements. Every other .pyx file is a kernel.
WITHOUT_OPENMP = {"batch", "cpu", "huge_pages", "replay", "constants", SHARED_UTILITY}  # loaded at import
BUILT_ONCE = {*WITHOUT_OPENMP, "pool"}

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"]
ISA_FLAGS = {"baseline": []} | ({"avx2": AVX2, "avx512": AVX512} if "x86_64" in sysconfig.get_platform() else {})
# Never -ffast-math: linking it flushes subnormals in the whole process.
KERNEL_FLAGS = ["-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fno-wrapv"]
KERNEL_FLAGS += ["-Wno-psabi", "-Wno-unused-function"]
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "initializedcheck": False,
    "cdivision": True,
    "auto_pickle": False,
}


def translate() -> list[Extension]:
    modules = [Extension(f"{PACKAGE}.{path.stem}", [str(path)]) for path in sorted(Path("pyx").glob("*.pyx"))]
    GENERATED.mkdir(parents=True, exist_ok=True)
    modules.append(Extension(f"{PACKAGE}.{SHARED_UTILITY}", [str(GENERATED / f"{SHARED_UTILITY}.c")]))
    return cythonize(
        modules,
        build_dir=str(GENERATED),
        include_path=["pyx"],
        compiler_directives=DIRECTIVES,
        shared_utility_qualified_name=f"{PACKAGE}.{SHARED_UTILITY}",
    )


def compiled(name: str, source: str, flags: list[str], depends: list[str]) -> Extension:
    return Extension(
        f"{PACKAGE}.{name}",
        [source],
        include_dirs=["include", numpy.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_25_API_VERSION"),
        ],
        extra_compile_args=["-g0", *flags],
        depends=[*depends, *map(str, Path("include").glob("*.h"))],
    )


def variants(module: Extension) -> list[Extension]:
    name, source = module.name.rpartition(".")[2], module.sources[0]
    if name in BUILT_ONCE:
        return [compiled(name, source, ["-O2"], [])]
    result = []
    for isa, flags in ISA_FLAGS.items():
        # A source file of its own gives each variant its own object file and entry point.
        wrapper = Path(source).with_name(f"{name}_{isa}.c")
        if not wrapper.exists():
            wrapper.write_text(f'#define PyInit_{name} PyInit_{name}_{isa}\n#include "{name}.c"\n')
        result.append(compiled(f"{name}_{isa}", str(wrapper), [*KERNEL_FLAGS, *flags], [source]))
    return result


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        if os.environ.get("FASTADAFACTOR_OPENMP") != "0" and self.has_openmp():
            for extension in self.extensions:
                if extension.name.rpartition(".")[2] not in WITHOUT_OPENMP:
                    extension.extra_compile_args.append("-fopenmp")
                    extension.extra_link_args.append("-fopenmp")
        super().build_extensions()

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text("#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_shared_object(objects, "probe.so", folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                self.warn("this compiler has no OpenMP: the kernels will use one thread")
                return False
        return True


setup(
    ext_modules=[variant for module in translate() for variant in variants(module)],
    cmdclass={"build_ext": BuildKernels},
)
