#pragma once

#include <torchloop/device/guard.hpp>
