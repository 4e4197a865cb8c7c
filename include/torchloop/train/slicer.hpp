#include <torchloop/train/trainer.hpp>
