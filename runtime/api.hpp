// All that generated C++ may use.

#pragma once

#include "kernels/convert/cpu/convert.hpp"
