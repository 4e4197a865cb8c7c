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
    apply_factor(optimizer, factor_at(updates));
  }

  void apply_factor(torch::optim::Optimizer& optimizer, double factor) {
    require_not_negative("schedule", "the factor", factor);
    notice_changes(optimizer);
    for (std::size_t i = 0; i < base.size(); ++i) {
      applied[i] = base[i] * scale * factor;
    }
    write_to(optimizer);
  }

  double factor_at(std::int64_t updates) const {
    return schedule ? schedule(std::max<std::int64_t>(updates - origin, 0)) : 1;
  }

  /// Whether the schedule is 0 from here on, and not only still to begin. It is tried at each of
  /// the next updates, and then at growing distances.
  bool has_run_out(std::int64_t updates) const {
    for (std::int64_t ahead = 0; ahead < std::int64_t{1} << 32; ahead += 1 + ahead / 1024) {
      if (factor_at(updates + ahead) != 0) return false;
    }
    return true;
  }

  void write_to(torch::optim::Optimizer& optimizer) const {
    for (std::size_t i = 0; i < applied.size(); ++i) {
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
    state.set("applied", applied);
    state.set("scale", scale);
    state.set("origin", schedule ? origin : -1);
    state.set("schedule_is_from_run", schedule_is_from_run);
    return state;
  }

  /// The program's own rates hold, unless the saved run had changed them as it ran. `updates` are
  /// the optimizer's own, and `saved_updates` the checkpoint's.
  Rates loaded(const State& state, std::int64_t updates, std::int64_t saved_updates) const {
    auto result = *this;
    const auto saved_initial = state.get<std::vector<double>>("initial");
    const auto saved_base = state.get<std::vector<double>>("base");
    const auto saved_applied = state.contains("applied") ? state.get<std::vector<double>>("applied")
                                                         : std::vector<double>();
    for (std::size_t i = 0; i < std::min({base.size(), saved_base.size(), saved_initial.size()});
         ++i) {
      // One that the program has set on its way here stays; `RunChanges` brings the run's back.
      const bool is_set =
          base[i] != initial[i] && updates <= saved_updates && !saved_applied.empty();
      if (!is_set) result.base[i] = saved_base[i] == saved_initial[i] ? initial[i] : saved_base[i];
      // So that a callback which reads the optimizer's own rate before the next update gets what it
      // would have.
      if (i < saved_applied.size() && (is_set || result.base[i] == saved_base[i])) {
        result.applied[i] = saved_applied[i];
      }
    }
    result.schedule_is_from_run =
        state.contains("schedule_is_from_run") && state.get<bool>("schedule_is_from_run");
    result.scale = state.get<double>("scale");
    // Before format 3, each schedule counted from the first update.
    const auto saved_origin = state.contains("origin") ? state.get<std::int64_t>("origin") : 0;
    // A load that goes back to before the schedule was set has it start there.
    if (schedule && updates > 0 && origin >= saved_updates && origin != saved_origin)
      result.origin = saved_updates;
    else if (saved_origin >= 0) result.origin = saved_origin;
    result.keeps_origin =
        saved_origin >= 0 && updates == 0 && (!schedule || result.schedule_is_from_run);
    return result;
  }

  Schedule schedule;
  /// The update from which the schedule counts.
  std::int64_t origin = 0;
  /// While a run resumes: the next schedule is the one that it had, set again.
  bool keeps_origin = false;
  /// Whether the schedule was set while a fit trained, and whether a resume has left it behind.
  bool schedule_is_from_run = false, schedule_is_lost = false;
  double scale = 1;
  /// For each group: the rate that it was made with, the one that the factors multiply, and their
  /// last product, which the optimizer has.
  std::vector<double> initial, base, applied;
};

}}}  // namespace torchloop::v1::detail
