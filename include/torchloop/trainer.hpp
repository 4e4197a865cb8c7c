#pragma once

#include <torchloop/train/predict.hpp>
#include <torchloop/train/supervised.hpp>
#include <torchloop/train/trainer.hpp>
