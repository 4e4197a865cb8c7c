#include <torchloop/metrics/history.hpp>
