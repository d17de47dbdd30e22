# did-megatron with flash-attn, Apex and nvcc, for A100, H100 and H200 nodes. docs/cluster.md shows it in use.
# This recipe has not been built. Check an image with `did doctor --full` before you rely on it.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

RUN apt-get update && apt-get install -y --no-install-recommends git g++ python3-dev python3-venv \
        ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/did
ENV PATH=/opt/did/bin:$PATH

# The versions that `make rehearse` tests. Apex refuses an nvcc of another version than torch's, which is 13.0.
COPY gpu-stack.txt /opt/did/
RUN pip install --no-cache-dir -c /opt/did/gpu-stack.txt torch numpy ninja packaging psutil setuptools wheel
ARG MAX_JOBS=8
RUN FLASH_ATTN_CUDA_ARCHS="80;90" pip install --no-cache-dir --no-build-isolation -c /opt/did/gpu-stack.txt flash-attn
RUN TORCH_CUDA_ARCH_LIST="8.0;9.0" APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-cache-dir --no-build-isolation \
        git+https://github.com/NVIDIA/apex@6424da3b4faa6c8f062da4a48c424fff3f02d42d

COPY . /opt/did/source
RUN pip install --no-cache-dir -c /opt/did/gpu-stack.txt '/opt/did/source[fp8]'
