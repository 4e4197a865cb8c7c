#include <torchloop/distributed/group.hpp>
