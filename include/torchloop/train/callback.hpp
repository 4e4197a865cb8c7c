#pragma once

// All that a callback needs.

#include <torchloop/train/hooks.hpp>
#include <torchloop/train/run.hpp>
