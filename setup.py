"""Maps the repository's folders to packages, and builds the C++ N-ratio."""

from setuptools import Extension, find_packages, setup

# These folders are installed inside did_megatron, so that a user's own modules can have these names.
FOLDERS = {f"did_megatron.{folder}": folder for folder in ("configs", "data_pipeline", "launchers")}
FOLDERS["did_megatron"] = "did_megatron"
inner = {f"{package}.{name}" for package, folder in FOLDERS.items() for name in find_packages(folder)}

setup(
    packages=sorted({*FOLDERS, *inner}),
    package_dir=FOLDERS,
    # A plain C library, which needs neither torch's headers nor Python's.
    ext_modules=[
        Extension(
            "did_megatron.ops._n_ratio_cpu",
            sources=["did_megatron/ops/csrc/n_ratio.cpp"],
            depends=["did_megatron/ops/csrc/n_ratio.h", "did_megatron/ops/csrc/count.h"],
            extra_compile_args=["-O3", "-std=c++17"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
