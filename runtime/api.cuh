// All that generated CUDA may use.

#pragma once

#include "kernels/convert/cuda/producing.cuh"
