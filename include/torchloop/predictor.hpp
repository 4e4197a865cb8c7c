#pragma once

#include <memory>
#include <span>
#include <torchloop/callbacks/published_weights.hpp>
#include <torchloop/executors/cuda/cuda_graphs.hpp>
#include <torchloop/runtime/model.hpp>
#include <torchloop/runtime/predicted.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {

template <class Subject>
Predicted predicted(Subject&& subject) {
  using Plain = std::remove_cvref_t<Subject>;
  if constexpr (is_instance<Plain, Model>) {
    return {forward_of(*subject), subject.ptr(), Access::state(subject).precision};
  } else if constexpr (std::derived_from<Plain, torch::nn::Module> &&
                       std::is_lvalue_reference_v<Subject>) {
    auto& module = const_cast<Plain&>(subject);
    return {forward_of(module), {std::shared_ptr<void>(), &module}};
  } else if constexpr (ModuleLike<Plain>) {
    const auto module = Adopt<Plain>::shared(std::forward<Subject>(subject));
    return {forward_of(*module), module};
  } else {
    return {[function = std::forward<Subject>(subject)](const Tensors& inputs) mutable {
      return call_with_tensors(function, inputs);
    }};
  }
}

class Prediction;

/// All of `Predictor` that does not depend on whether a file was compiled with CUDA's headers.
class PredictorCore {
 public:
  PredictorCore(Predicted subject, const Tensors& example, const FindCapturer& find,
                std::optional<PublishedWeights> source);
  ~PredictorCore();
  PredictorCore(PredictorCore&&) noexcept;
  PredictorCore& operator=(PredictorCore&&) noexcept;

  Tensors run(const Tensors& inputs, bool derives) const;
  void run(std::span<const PlainMemory> inputs, std::span<const PlainMemory> outputs,
           bool derives) const;
  const std::vector<RowType>& types(bool of_outputs) const;
  torch::Device device() const;

 private:
  std::unique_ptr<Prediction> state_;
};

}  // namespace detail

inline namespace TORCHLOOP_CAPTURE_NAMESPACE {

/// Runs a model in eval mode through the compiler, on the model's device and with the weights that
/// it has at each call. What cannot be compiled runs as usual. It serves one thread at a time.
class Predictor {
 public:
  /// `subject` is a `Model`, a module, or a function of tensors that does the same each time. A
  /// module that is given by reference must outlive the predictor. `example` has a batch or a row
  /// of each input.
  template <class Subject>
  Predictor(Subject&& subject, const std::vector<torch::Tensor>& example)
      : core_(detail::predicted(std::forward<Subject>(subject)), example, &detail::find_capturer,
              std::nullopt) {}

  /// For a thread that acts while another trains. Before a call, it copies any newer weights into
  /// `own`, a model of the same structure that no other thread uses.
  template <ModuleLike Module>
  Predictor(Module&& own, const std::vector<torch::Tensor>& example,
            const PublishedWeights& weights)
      : core_(detail::predicted(std::forward<Module>(own)), example, &detail::find_capturer,
              weights) {}

  /// The first output, for batches or for one row of each input.
  template <std::convertible_to<torch::Tensor>... Tensors>
  torch::Tensor operator()(const Tensors&... inputs) const {
    return core_.run({inputs...}, /*derives=*/false).front();
  }
  /// All outputs.
  std::vector<torch::Tensor> operator()(const std::vector<torch::Tensor>& inputs) const {
    return core_.run(inputs, /*derives=*/false);
  }
  /// On plain memory. On a CPU, where each operation has a kernel, it allocates nothing and takes
  /// no lock once it has seen that number of rows.
  void operator()(PlainMemory input, PlainMemory output) const {
    run(std::span(&input, 1), std::span(&output, 1));
  }
  /// The same for several inputs, and for the first so many outputs.
  void run(std::span<const PlainMemory> inputs, std::span<const PlainMemory> outputs) const {
    core_.run(inputs, outputs, /*derives=*/false);
  }

  /// Each row's derivatives, as [rows, outputs, inputs]. Those count the elements of all
  /// floating-point outputs and inputs, one tensor after the other. No row may depend on another.
  template <std::convertible_to<torch::Tensor>... Tensors>
  torch::Tensor jacobian(const Tensors&... inputs) const {
    return jacobian(std::vector<torch::Tensor>{inputs...});
  }
  /// The same for a list of inputs.
  torch::Tensor jacobian(const std::vector<torch::Tensor>& inputs) const {
    return core_.run(inputs, /*derives=*/true).front();
  }
  /// The same on plain memory.
  void jacobian(PlainMemory input, PlainMemory slopes) const {
    core_.run(std::span(&input, 1), std::span(&slopes, 1), /*derives=*/true);
  }

  /// What a row of each input is.
  const std::vector<RowType>& inputs() const { return core_.types(/*of_outputs=*/false); }
  /// What a row of each output is.
  const std::vector<RowType>& outputs() const { return core_.types(/*of_outputs=*/true); }
  /// Where it computes, and where the tensors that it returns are.
  torch::Device device() const { return core_.device(); }

 private:
  detail::PredictorCore core_;
};

}  // namespace TORCHLOOP_CAPTURE_NAMESPACE

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS
#include <torchloop/runtime/prediction.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE PredictorCore::PredictorCore(Predicted subject, const Tensors& example,
                                              const FindCapturer& find,
                                              std::optional<PublishedWeights> source)
    : state_(std::make_unique<Prediction>(std::move(subject), example, find)) {
  if (!source) return;
  state_->refresh = [weights = *source, module = state_->module(),
                     version = std::int64_t{0}]() mutable {
    if (weights.version() != version) version = weights.copy_to(module);
  };
  state_->refresh();
}

TORCHLOOP_INLINE PredictorCore::~PredictorCore() = default;
TORCHLOOP_INLINE PredictorCore::PredictorCore(PredictorCore&&) noexcept = default;
TORCHLOOP_INLINE PredictorCore& PredictorCore::operator=(PredictorCore&&) noexcept = default;

TORCHLOOP_INLINE Tensors PredictorCore::run(const Tensors& inputs, bool derives) const {
  return state_->run(inputs, derives);
}

TORCHLOOP_INLINE void PredictorCore::run(std::span<const PlainMemory> inputs,
                                         std::span<const PlainMemory> outputs, bool derives) const {
  state_->run(inputs, outputs, derives);
}

TORCHLOOP_INLINE const std::vector<RowType>& PredictorCore::types(bool of_outputs) const {
  return of_outputs ? state_->outputs : state_->inputs;
}

TORCHLOOP_INLINE torch::Device PredictorCore::device() const { return state_->device; }

}}}  // namespace torchloop::v1::detail
#endif
