#pragma once

// All but what is opt-in: captured.hpp, compiled.hpp, distributed.hpp, exported.hpp, predictor.hpp
// and script.hpp.

#include <torchloop/trainer.hpp>
// What a trainer does not need:
#include <torchloop/accumulator.hpp>
#include <torchloop/callbacks/checkpointing.hpp>
#include <torchloop/callbacks/csv_log.hpp>
#include <torchloop/callbacks/early_stopping.hpp>
#include <torchloop/callbacks/gradient_norm.hpp>
#include <torchloop/callbacks/profile.hpp>
#include <torchloop/callbacks/progress.hpp>
#include <torchloop/callbacks/published_weights.hpp>
#include <torchloop/callbacks/reduce_on_plateau.hpp>
#include <torchloop/callbacks/stop_on_non_finite.hpp>
#include <torchloop/callbacks/stop_on_signal.hpp>
#include <torchloop/callbacks/tensorboard_log.hpp>
#include <torchloop/callbacks/time_limit.hpp>
#include <torchloop/callbacks/weight_average.hpp>
#include <torchloop/core/version.hpp>
#include <torchloop/data/subset.hpp>
#include <torchloop/device_guard.hpp>
#include <torchloop/hooks/cpu_cache.hpp>
#include <torchloop/hooks/tuned_kernels.hpp>
#include <torchloop/io/tensor_files.hpp>
#include <torchloop/io/weights.hpp>
#include <torchloop/optim/muon.hpp>
#include <torchloop/recompute/recompute.hpp>
#include <torchloop/train/find_lr.hpp>
#include <torchloop/train/summary.hpp>
