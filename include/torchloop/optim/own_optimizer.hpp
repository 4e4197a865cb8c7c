#pragma once

#include <torch/optim/optimizer.h>
#include <torch/utils.h>

#include <torchloop/core/number.hpp>
#include <torchloop/core/weights.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What a plan knows a tensor by. On a CPU it follows a storage to other memory.
inline std::int64_t place_of(const torch::Tensor& tensor) {
  if (!tensor.defined()) return 0;
  const auto& own = *tensor.unsafeGetTensorImpl();
  if (!own.is_cpu()) return reinterpret_cast<std::intptr_t>(tensor.const_data_ptr());
  return reinterpret_cast<std::intptr_t>(own.unsafe_storage().unsafeGetStorageImpl()) ^
         (own.storage_offset() << 32);
}

/// Adds a tensor's place to a checksum of places.
inline void add_place(std::uint64_t& checksum, const torch::Tensor& tensor) {
  if (tensor.defined())
    checksum = checksum * 0x9e3779b97f4a7c15U + static_cast<std::uint64_t>(place_of(tensor));
}

/// The base of torchloop's optimizers. They can take their rates, and whether to leave an update
/// out, from tensors. So their updates can be recorded.
class OwnOptimizer : public torch::optim::Optimizer {
 public:
  using Optimizer::Optimizer;

  torch::Tensor step(LossClosure closure = nullptr) override {
    const torch::AutoGradMode with_gradients(true);
    auto loss = closure ? closure() : torch::Tensor();
    update_all({}, {});
    return loss;
  }

 private:
  friend class Descent;

  /// `rates` has one for each group, or none where those of the options hold. Where `skip`, a float
  /// on the device, is 1, nothing changes.
  void update_all(const Tensors& rates, const torch::Tensor& skip) {
    const torch::NoGradGuard no_gradients;
    for (std::size_t i = 0; auto& group : param_groups_)
      update_group(group, rates.empty() ? Number(group.options().get_lr()) : Number(rates[i++]),
                   skip);
  }

  virtual void update_group(torch::optim::OptimizerParamGroup& group, const Number& rate,
                            const torch::Tensor& skip) = 0;
  virtual bool takes_rate_as_tensor() const = 0;
  /// A checksum of the places of a parameter's state.
  virtual std::uint64_t places_of(const torch::optim::OptimizerParamState& state) const = 0;
};

}}}  // namespace torchloop::v1::detail
