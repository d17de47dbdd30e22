"""Builds the C++ N-ratio. It is a plain C library, so it needs neither torch's headers nor Python's."""

from setuptools import Extension, setup

setup(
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
