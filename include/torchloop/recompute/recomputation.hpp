#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include <deque>
#include <mutex>
#include <torchloop/core/freed_memory.hpp>
#include <torchloop/core/warnings.hpp>
#include <torchloop/device/precision.hpp>
#include <torchloop/hooks/draws.hpp>
#include <torchloop/hooks/saved_tensors.hpp>
#include <torchloop/hooks/tensor_changes.hpp>
#include <torchloop/recompute/result_samples.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Whether autocast is on for the CPU and for one device, and with which types.
class AutocastSetting {
 public:
  explicit AutocastSetting(torch::Device device)
      : type_(device.type()), on_cpu_(now(at::kCPU)), on_device_(now(type_)) {}

  void run(const std::function<void()>& work) const {
    const AutocastScope cpu(at::kCPU, on_cpu_), device(type_, on_device_);
    work();
  }

 private:
  static Precision now(c10::DeviceType type) {
    if (!at::autocast::is_autocast_enabled(type)) return Precision::fp32;
    return at::autocast::get_autocast_dtype(type) == torch::kHalf ? Precision::fp16
                                                                  : Precision::bf16;
  }

  c10::DeviceType type_;
  Precision on_cpu_, on_device_;
};

/// One call of `recompute`.
///
/// The first run builds the usual autograd graph, and then lets go of the tensors that the graph
/// has saved. When a backward pass asks for one, a second run saves the same tensors in the same
/// order, and they take their places. So the gradients come from the same graph and the same
/// values.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  /// It returns the results by which a second run can be told from the first, if any.
  using Work = std::function<Tensors(const Tensors&)>;
  /// Puts a state in force for as long as its result lives.
  using Scope = std::function<std::shared_ptr<void>()>;

  /// What a second run must enter too, if the first begins now.
  static inline thread_local Scope scope_in_force;

  Recomputation(const Tensors& inputs, Work again)
      : again_(std::move(again)), device_(device_of(inputs)) {
    // Saved as any tensor is, so that an enclosing recomputation lets go of these too.
    for (const auto& input : inputs) inputs_.emplace_back(input, /*is_output=*/false);
  }

  void run_first(const Tensors& inputs, const std::function<Tensors()>& work) {
    if (!Interception::is_available()) {
      warn_once("recompute: it keeps the activations, since another library has its dispatch key");
      return static_cast<void>(work());
    }
    // A plan repeats the operations, but would not draw the same numbers in the second run.
    const bool is_recorded = ThreadMode::recording() != nullptr;
    Running running{this, std::nullopt};
    const auto ended = c10::make_scope_exit([&] { current_ = running.outer; });
    current_ = &running;
    const SavedTensorScope scope([this] {
      return std::make_unique<Hook>(shared_from_this(), [this](const auto& saved, bool is_trained) {
        saved_.emplace_back(saved, is_trained);
      });
    });
    Tensors results;
    const auto watched = [&] { changes_.watch([&] { results = work(); }); };
    is_recorded ? watched() : draws_.watch(device_, watched);
    if (!is_recorded) samples_ = ResultSamples(results);
    if (is_recorded && changes_.has_drawn()) {
      warn_once(
          "recompute: in a compiled or captured step, a function that draws random numbers keeps "
          "its activations");
    } else if (changes_.changed_a_graph() || std::ranges::any_of(inputs, [&](const auto& input) {
                 return changes_.include(input) && !input.is_leaf();
               })) {
      warn_once(
          "recompute: a function that changes an activation from outside it in place, such as its "
          "input, keeps its activations");
    } else {
      let_go();
      for (const auto& input : inputs)
        changed_inputs_.push_back(changes_.include(input) ? input : torch::Tensor());
    }
  }

  /// For a result that a second run must not compute again, such as a sum over processes.
  static torch::Tensor once(const std::function<torch::Tensor()>& compute) {
    return once_in(current_, compute);
  }

 private:
  /// A tensor that autograd has saved.
  struct Saved {
    bool is_unchanged() const { return values._version() == version; }

    torch::Tensor values;
    std::int64_t version = 0;
  };

  /// What the first run saved at one turn.
  struct Expected {
    Expected(const std::shared_ptr<Saved>& saved, bool is_trained)
        : place(saved),
          sizes(saved->values.sizes().vec()),
          dtype(saved->values.scalar_type()),
          version(is_trained ? saved->version : -1) {}

    std::weak_ptr<Saved> place;
    std::vector<std::int64_t> sizes;
    torch::Dtype dtype;
    /// The writes that it has had, if it needs a gradient. An update in between shows there.
    std::int64_t version;
  };

  class Hook final : public torch::autograd::SavedVariableHooks {
   public:
    using Note = std::function<void(const std::shared_ptr<Saved>&, bool is_trained)>;
    /// In a second run there is no `owner`, and the values stay.
    Hook(std::shared_ptr<Recomputation> owner, Note note)
        : owner_(std::move(owner)), note_(std::move(note)) {}

    void call_pack_hook(const torch::Tensor& tensor) override {
      *saved_ = {tensor.tensor_data(), tensor._version()};
      note_(saved_, tensor.requires_grad());
    }
    torch::Tensor call_unpack_hook() override {
      return owner_ ? owner_->take(*saved_) : saved_->values;
    }

   private:
    std::shared_ptr<Recomputation> owner_;
    Note note_;
    std::shared_ptr<Saved> saved_ = std::make_shared<Saved>();
  };

  /// A run that is under way on this thread.
  struct Running {
    Recomputation* of;
    /// Set in a second run: how many results of `once` it has used.
    std::optional<std::size_t> used;
    Running* outer = current_;
  };

  static torch::Device device_of(const Tensors& inputs) {
    for (const auto& input : inputs) {
      if (input.defined() && !input.is_cpu()) return input.device();
    }
    return torch::kCPU;
  }

  static torch::Tensor once_in(Running* run, const std::function<torch::Tensor()>& compute) {
    if (run == nullptr) return compute();
    if (!run->used)
      return run->of->results_.emplace_back(once_in(run->outer, compute).variable_data()).clone();
    require_same_run(*run->used < run->of->results_.size());
    return run->of->results_[(*run->used)++].clone();
  }

  static void warn_once(std::string_view message) {
    static thread_local Warnings warnings;
    warnings.give(message);
  }

  static void require_same_run(bool same) {
    require(same,
            "recompute: the function did something else when it ran again. It must not depend on a "
            "value that has changed since the forward pass, such as a loop's counter, a tensor "
            "that it captured, a "
            "module's mode or which weights are frozen");
  }

  void let_go() {
    for (const auto& expected : saved_) {
      const auto saved = expected.place.lock();
      if (!saved || !saved->is_unchanged()) continue;
      const auto values = std::exchange(saved->values, {});
      if (values.is_cpu() && values.has_storage() && values.storage().use_count() == 1)
        cpu_bytes_ += values.storage().nbytes();
    }
    has_let_go_ = true;
    note_freed(cpu_bytes_);
  }

  /// The graph gives each tensor up as it uses it, so a pass that retains the graph saves memory
  /// too.
  torch::Tensor take(Saved& saved) {
    const std::scoped_lock lock(mutex_);
    if (!saved.values.defined()) run_again();
    require(saved.is_unchanged(), "recompute: a tensor of shape ", saved.values.sizes(),
            " that the backward pass needs has been changed in place");
    return has_let_go_ ? std::exchange(saved.values, {}) : saved.values;
  }

  void run_again() {
    note_freed(cpu_bytes_);  // about as much as the block after this one has given up
    auto inputs = changed_inputs_;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      try {
        if (!inputs[i].defined()) inputs[i] = inputs_[i].unpack();
      } catch (c10::Error& error) {
        TORCH_RETHROW(
            error, "recompute needs its inputs again: write x = x + recompute(f, x), and not +=");
      }
    }
    std::vector<Saved> found;
    changes_.rewound([&] {
      Running running{this, 0};
      const auto ended = c10::make_scope_exit([&] { current_ = running.outer; });
      current_ = &running;
      const torch::AutoGradMode with_gradients(true);
      const SavedTensorScope scope([&] {
        return std::make_unique<Hook>(nullptr,
                                      [&](const auto& saved, bool) { found.push_back(*saved); });
      });
      const auto entered = scope_ ? scope_() : nullptr;
      Tensors results;
      autocast_.run([&] { draws_.repeat([&] { results = again_(inputs); }); });
      hand_over(found);
      require_same_run(samples_.match(results));
    });
  }

  void hand_over(const std::vector<Saved>& found) {
    require_same_run(
        std::ranges::equal(found, saved_, [](const Saved& now, const Expected& before) {
          return now.values.sizes() == before.sizes && now.values.scalar_type() == before.dtype;
        }));
    for (std::size_t i = 0; i < found.size(); ++i) {
      const auto saved = saved_[i].place.lock();
      if (!saved || saved->values.defined()) continue;
      const auto& values = found[i].values;
      if (changes_.include(values)) {
        *saved = {values.clone()};  // it is about to get its present values back
        saved->version = saved->values._version();
        continue;
      }
      require(saved_[i].version < 0 || saved_[i].version == found[i].version,
              "recompute: a weight has changed between the forward and the backward pass");
      *saved = found[i];
    }
  }

  static inline thread_local Running* current_ = nullptr;

  Work again_;
  torch::Device device_;
  std::deque<torch::autograd::SavedVariable> inputs_;
  /// In their places, those that `changes_` rewinds, such as a buffer. Autograd would refuse them.
  Tensors changed_inputs_;
  AutocastSetting autocast_{device_};
  Scope scope_ = scope_in_force;
  ResultSamples samples_;
  Draws draws_;
  TensorChanges changes_;
  std::vector<Expected> saved_;
  Tensors results_;
  /// What letting go has freed.
  std::size_t cpu_bytes_ = 0;
  bool has_let_go_ = false;
  std::mutex mutex_;
};

}}}  // namespace torchloop::v1::detail
