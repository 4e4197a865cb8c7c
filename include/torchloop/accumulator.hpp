#pragma once

#include <torchloop/metrics/accumulator.hpp>
