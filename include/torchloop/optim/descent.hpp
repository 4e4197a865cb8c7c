#pragma once

#include <map>
#include <span>
#include <torchloop/compile/compiler.hpp>
#include <torchloop/optim/backward.hpp>
#include <torchloop/optim/clipping.hpp>
#include <torchloop/optim/kinds.hpp>
#include <torchloop/optim/rates.hpp>
#include <torchloop/optim/skipped_updates.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Turns an update's gradients into new weights: it clips, sets the rates, steps and counts.
///
/// `updates` counts those that changed the weights, and each was taken at the schedule's rate for
/// its count. On an accelerator a skipped update counts too, since the host does not wait to see
/// it.
class Descent {
 public:
  Descent(const std::string& name, Replica& replica, torch::optim::Optimizer& optimizer)
      : skipped(name),
        name_(name),
        replica_(replica),
        optimizer_(optimizer),
        own_(dynamic_cast<OwnOptimizer*>(&optimizer)),
        is_fused_(is_one_of<FusedOptimizer>(optimizer)) {
    rates.notice_changes(optimizer);
  }

  static constexpr std::int64_t most_in_a_recording = 4096;

  /// The updates of a recording so far.
  std::int64_t count_in(const ThreadMode& mode) const {
    return std::ranges::count(mode.work.after, this, &LateAction::subject);
  }

  bool can_be_recorded() const { return own_ != nullptr && own_->takes_rate_as_tensor(); }

  /// Whether the update runs the user's code, which a later check must be able to run again.
  bool is_recorded_rule() const { return !is_fused_ && can_be_recorded(); }

  /// Lets it compile its updates, for the device of a compiled step.
  void get_compiler_from(const Compiler& step) {
    if (!compiler && can_be_recorded())
      compiler = step.another("update of \"" + name_ + '"', is_fused_);
  }

  /// With `compiles`, the gradients have the memory that they had in earlier updates.
  void apply(const Tensors& gradients, bool compiles) {
    if (own_ == nullptr) return apply_by(gradients, nullptr, [&] { optimizer_.step(); });
    compiles = compiles && compiler && gains_from_a_plan(gradients);
    // A kernel can leave an update out, where the host could not read the norm without a wait.
    const bool clips = ThreadMode::recording() != nullptr ||
                       (!gradients.front().is_cpu() && (is_fused_ || compiles));
    if (!clips && !clip_and_wait(gradients, nullptr)) return;
    if (!compiles) return step(gradients, clips);
    auto key = places_of_gradients();
    compiler->run(key, {{}, /*are_lent=*/false, [&] { return as_function(gradients, clips); }});
  }

  /// For an update that `take` takes. With `shards`, the gradients are a part of that group's.
  void apply_by(const Tensors& gradients, const Collectives* shards,
                c10::function_ref<void()> take) {
    if (!clip_and_wait(gradients, shards)) return;
    rates.apply_factor(optimizer_, factor_at(updates));
    take();
    count({});
  }

  Rates rates;
  Clipping clipping;
  SkippedUpdates skipped;
  std::int64_t updates = 0;
  torch::Tensor gradient_norm;
  std::unique_ptr<Compiler> compiler;
  /// Whether a compiled step has taken an update by itself.
  bool is_part_of_a_step = false;

 private:
  /// Where the updates of a recording read a group's rate: the first at place 0, and so on.
  struct RateTable {
    void set(std::int64_t place, double rate) {
      if (rate == std::exchange(values[static_cast<std::size_t>(place)], rate)) return;
      if (!tensor.is_cpu()) tensor[place].fill_(rate);
      else if (tensor.scalar_type() == at::kFloat)
        tensor.data_ptr<float>()[place] = static_cast<float>(rate);
      else tensor.data_ptr<double>()[place] = rate;
    }

    torch::Tensor tensor;
    std::vector<double> values = std::vector<double>(most_in_a_recording);
  };

  [[gnu::flatten]] Compiler::Key places_of_gradients() const {
    Compiler::Key key;
    for (const auto& group : optimizer_.param_groups()) {
      for (const auto& parameter : group.params())
        key.push_back(place_of(parameter.mutable_grad()));
    }
    return key;
  }

  /// On a CPU, a larger update is all arithmetic, and its recording would copy all its state.
  [[gnu::flatten]] bool gains_from_a_plan(const Tensors& gradients) const {
    std::int64_t elements = 0;
    for (const auto& gradient : gradients) elements += gradient.numel();
    return !replica_.device.is_cpu() || elements <= 1 << 18;
  }

  double factor_at(std::int64_t count) const {
    require(
        !rates.schedule_is_lost, "checkpoint: optimizer \"", name_,
        "\" was given a new schedule while the run trained, and a checkpoint cannot hold a "
        "function. Set that schedule again in on_fit_begin, or use one schedule for the whole fit");
    return rates.factor_at(count);
  }

  /// False where the update is to be left out.
  bool clip_and_wait(const Tensors& gradients, const Collectives* shards) {
    gradient_norm = clipping.apply(gradients, shards);
    if (clipping.max_norm == Clipping::off) return true;
    const bool is_finite = std::isfinite(gradient_norm.item<double>());
    skipped.note(!is_finite, /*has_trained=*/updates > 0);
    return is_finite;
  }

  /// `skip` is what the kernels were given.
  void count(const torch::Tensor& skip) {
    if (skip.defined() && skip.is_cpu()) {
      const bool is_skipped = skip.item<float>() != 0;
      skipped.note(is_skipped, /*has_trained=*/updates > 0);
      if (is_skipped) return;
    } else if (skip.defined()) {
      skipped.note(skip, replica_.checks);
    }
    ++updates;
    rates.keeps_origin = false;
  }

  TensorFunction as_function(const Tensors& gradients, bool clips) {
    const auto parameters = parameters_of(optimizer_);
    Tensors own;
    for (const auto& parameter : parameters) own.push_back(parameter.grad());
    return [=, this](const Tensors&) {
      const torch::NoGradGuard no_gradients;
      const NoAutocast no_autocast;
      const GradientsSetAside present(parameters);
      for (std::size_t i = 0; i < own.size(); ++i) parameters[i].mutable_grad() = own[i];
      step(gradients, clips);
    };
  }

  void step(const Tensors& gradients, bool clips) {
    const auto norm = clips ? clipping.apply(gradients) : torch::Tensor();
    const auto skip = clips ? clipping.skip_flag(norm) : torch::Tensor();
    auto* const mode = ThreadMode::recording();
    if (mode == nullptr) {
      rates.apply_factor(optimizer_, factor_at(updates));
      own_->update_all({}, skip);
      if (clips) gradient_norm = norm;
      return count(skip);
    }
    const auto earlier = count_in(*mode);
    if (earlier == 0) assume_same_state(*mode, clips);
    // On a CPU a skipped update takes no place in the schedule, so the plan counts the others.
    const bool counts_places = skip.defined() && skip.is_cpu();
    torch::Tensor place;
    if (counts_places)
      place = earlier == 0 ? at::zeros({1}, at::kLong)
                           : std::ranges::find(mode->work.after.rbegin(), mode->work.after.rend(),
                                               this, &LateAction::subject)
                                 ->outputs.back();
    const auto factor = std::make_shared<double>();
    Tensors group_rates;
    for (const auto* table : tables_for(*mode, earlier, arithmetic_type_of(gradients), factor))
      group_rates.push_back(counts_places ? table->tensor.index_select(0, place)[0]
                                          : table->tensor[earlier]);
    own_->update_all(group_rates, skip);
    LateAction action{"an update of " + name_, this};
    action.run = [this, factor, clips, counts_places, late_norm = action.keep(norm),
                  late_skip = action.keep(skip), changed = trainable_parameters(optimizer_)] {
      rates.apply_factor(optimizer_, counts_places ? factor_at(updates) : *factor);
      for (const auto& parameter : changed) parameter.unsafeGetTensorImpl()->bump_version();
      if (clips) gradient_norm = late_norm.defined() ? late_norm.clone() : late_norm;
      count(late_skip);
    };
    if (counts_places) action.keep(place + (skip == 0));
    mode->work.after.push_back(std::move(action));
  }

  /// Each group's table. Before each run, the place after the `earlier` ones gets its rate, and
  /// `factor` gets the schedule's.
  std::vector<RateTable*> tables_for(ThreadMode& mode, std::int64_t earlier, torch::Dtype dtype,
                                     const std::shared_ptr<double>& factor) {
    std::vector<RateTable*> tables;
    for (std::size_t group = 0; group < optimizer_.param_groups().size(); ++group) {
      const ThreadMode::Pause pause;
      auto& tensor = tables.emplace_back(&rate_tables_[{group, dtype}])->tensor;
      if (!tensor.defined())
        tensor = at::zeros({most_in_a_recording}, at::device(replica_.device).dtype(dtype));
    }
    mode.before_each_run([this, earlier, factor, tables] {
      require_not_negative("schedule", "the factor", *factor = factor_at(updates + earlier));
      rates.notice_changes(optimizer_);
      for (std::size_t i = 0; i < tables.size(); ++i)
        tables[i]->set(earlier, rates.base[i] * rates.scale * *factor);
    });
    return tables;
  }

  void assume_same_state(ThreadMode& mode, bool clips) const {
    // A group that is added later changes the key.
    const auto visit = [this, clips, groups = optimizer_.param_groups().size()](const auto& one) {
      for (const double limit : {clipping.max_norm, clipping.max_value, clipping.measure ? 1. : 0.})
        one(clips ? std::bit_cast<std::int64_t>(limit) : 0);
      for (const auto& group : std::span(optimizer_.param_groups())
                                   .first(std::min(groups, optimizer_.param_groups().size()))) {
        one(reinterpret_cast<std::intptr_t>(&group.options()));
        for (const auto& parameter : group.params()) {
          one(place_of(parameter));
          const auto state = optimizer_.state().find(parameter.unsafeGetTensorImpl());
          if (state != optimizer_.state().end())
            one(static_cast<std::int64_t>(own_->places_of(*state->second)));
        }
      }
    };
    mode.work.assumptions.push_back(unchanged(visit));
  }

  std::string name_;
  Replica& replica_;
  torch::optim::Optimizer& optimizer_;
  OwnOptimizer* own_;
  bool is_fused_;
  /// By the group and the type.
  std::map<std::pair<std::size_t, torch::Dtype>, RateTable> rate_tables_;
};

}}}  // namespace torchloop::v1::detail
