// All that generated CUDA may use.

#pragma once

#include "kernels/common/cuda/codebook.cuh"
#include "kernels/convert/cuda/noise.cuh"
#include "kernels/convert/cuda/producing.cuh"
