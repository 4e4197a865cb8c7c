#include <torchloop/cpu/kernels.hpp>
