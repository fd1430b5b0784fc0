"""The CUDA backend: C++ skeletons in include/, compiled by NVRTC and launched through the driver."""
