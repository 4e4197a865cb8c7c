#pragma once

#include "c/arrays.hpp"

namespace bindings {

/// A host's array in checkpoints.
struct KeptArray {
  void save(tl::State& state) const {
    const Array array(given, "kept array", 0);
    state.set("ranks", ranks);
    state.set("values", array.read(array.dtype, device).clone());
    array.release(device);
  }

  void load(const tl::State& state) const {
    const Array array(given, "kept array", 0);
    const auto values = state.get("values");
    require(state.get<std::int64_t>("ranks") == ranks, "the checkpoint has \"", name, "\" for ",
            state.get<std::int64_t>("ranks"), " ranks, and this run has ", ranks,
            ". Resume with as many, or start anew from the setting \"weights\"");
    const auto in_own_order = [&](std::vector<std::int64_t> sizes) {
      if (given.in_fortran_order != 0) std::ranges::reverse(sizes);
      return c10::Join(" x ", sizes);
    };
    require(values.sizes() == c10::IntArrayRef(array.shape) && values.scalar_type() == array.dtype,
            "the checkpoint has \"", name, "\" as ", values.scalar_type(), '(',
            in_own_order(values.sizes().vec()), "), and this program keeps it as ", array.dtype,
            '(', in_own_order({array.shape.begin(), array.shape.end()}), ')');
    array.write(values, device);
  }

  std::string name;
  tl_array given;
  torch::Device device;
  std::int64_t ranks;
};

/// Trials that share a directory would otherwise all go on from the first one.
struct KeptSeed {
  void save(tl::State& state) const { state.set("value", seed); }

  void load(const tl::State& state) const {
    const auto saved = state.get<std::uint64_t>("value");
    require(saved == seed, "the checkpoint has the \"seed\" ", saved, ", and these settings ", seed,
            ". Give each seed a \"checkpoints.directory\" of its own");
  }

  std::uint64_t seed;
};

inline constexpr auto advice_on_divergence =
    ": training has diverged, and nothing more is saved. Start again from the last checkpoint, "
    "with a lower \"optimizer.lr\" or with \"clip_norm\"";

/// So that a run that has diverged replaces no good checkpoint or model.
inline void require_finite_weights(const tl::Runtime& rt) {
  for (const auto& [name, weight] : rt.weights()) {
    // A mask among the buffers may be infinite.
    require(!(weight.requires_grad() ? ~weight.isfinite() : weight.isnan()).any().item<bool>(),
            name, " is not finite", advice_on_divergence);
  }
}

/// Saves whenever it is told to, also with no update since the last time: the host's arrays change.
struct HostCheckpoints : tl::Checkpointing {
  using Checkpointing::Checkpointing;

  void before_save(tl::Run& run) override { require_finite_weights(run.runtime()); }

  void on_save(tl::Run& run) override {
    if (std::exchange(is_asked, false)) Checkpointing::on_update_end(run);
    Checkpointing::on_save(run);
  }

  bool is_asked = false;
};

}  // namespace bindings
