#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <torchloop/core/state.hpp>
#include <torchloop/optim/schedule.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Sets each group's learning rate to its base rate times the schedule and the scale.
struct Rates {
  void apply(torch::optim::Optimizer& optimizer, std::int64_t updates) {
    const double factor = schedule ? schedule(updates) : 1;
    require_not_negative("schedule", "the factor", factor);
    notice_changes(optimizer);
    for (std::size_t i = 0; i < base.size(); ++i) {
      applied[i] = base[i] * scale * factor;
      optimizer.param_groups()[i].options().set_lr(applied[i]);
    }
  }

  /// A rate that somebody set on the optimizer itself becomes the group's base rate.
  void notice_changes(const torch::optim::Optimizer& optimizer) {
    const auto& groups = optimizer.param_groups();
    for (std::size_t i = 0; i < groups.size(); ++i) {
      const double lr = groups[i].options().get_lr();
      require_not_negative("optimizer", "lr", lr);
      if (i == base.size()) {
        for (auto* list : {&initial, &base, &applied}) list->push_back(lr);
      }
      if (lr != applied[i]) base[i] = applied[i] = lr;
    }
  }

  State saved() const {
    State state;
    state.set("initial", initial);
    state.set("base", base);
    state.set("scale", scale);
    return state;
  }

  /// The program's own rates hold, unless the saved run had changed them as it ran.
  Rates loaded(const State& state) const {
    auto result = *this;
    const auto saved_initial = state.get<std::vector<double>>("initial");
    const auto saved_base = state.get<std::vector<double>>("base");
    for (std::size_t i = 0; i < std::min({base.size(), saved_base.size(), saved_initial.size()});
         ++i) {
      result.base[i] = saved_base[i] == saved_initial[i] ? initial[i] : saved_base[i];
    }
    result.scale = state.get<double>("scale");
    return result;
  }

  Schedule schedule;
  double scale = 1;
  std::vector<double> initial, base, applied;
};

}}}  // namespace torchloop::v1::detail
