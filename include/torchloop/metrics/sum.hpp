#pragma once

#include <cstdint>
#include <torchloop/core/number.hpp>
#include <torchloop/core/state.hpp>
#include <type_traits>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A running sum. Integers stay exact, and what is on an accelerator stays there until it is read.
/// Tensors are replaced and never written to, so a copy is a snapshot.
class Sum {
 public:
  template <class T>
    requires std::is_arithmetic_v<T>
  void add(T value) {
    if constexpr (std::is_integral_v<T>) whole_ += static_cast<std::int64_t>(value);
    else real_ += static_cast<double>(value);
  }

  /// Adds all elements of `tensor`.
  void add(const torch::Tensor& tensor) {
    const auto dtype = type_of_sum(tensor);
    const bool whole = dtype == torch::kLong;
    const auto term = tensor.dim() == 0 ? tensor : tensor.detach().sum(dtype);
    if (term.is_cpu()) whole ? add(term.item<std::int64_t>()) : add(term.item<double>());
    else if (whole) add_on_device(device_whole_, whole_, term.detach(), 1, dtype);
    else add_on_device(device_real_, real_, term.detach(), 1, dtype);
  }

  /// What adds as much as `value` does now, however that changes later.
  static torch::Tensor term_of(const torch::Tensor& value) {
    const auto dtype = type_of_sum(value);
    return value.detach().sum(dtype);
  }
  template <class T>
    requires std::is_arithmetic_v<T>
  static T term_of(T value) {
    return value;
  }

  void add_scaled(const Number& number, double factor) {
    if (number.on_host()) {
      real_ += number.value() * factor;
    } else {
      const auto& term = number.tensor();
      add_on_device(device_real_, real_, term, factor, wide_float(term.device()));
    }
  }

  double read() const { return static_cast<double>(read_whole()) + read_real(); }

  /// The real part of the sum, with no wait for the device.
  Number lazy() const { return device_real_.defined() ? Number(device_real_ + real_) : real_; }

  /// Moves the real parts to the host, with one wait for their device.
  static void bring_to_host(std::vector<Sum*> sums) {
    std::erase_if(sums, [](const Sum* sum) { return !sum->device_real_.defined(); });
    if (sums.empty()) return;
    std::vector<torch::Tensor> parts;
    parts.reserve(sums.size());
    for (auto* sum : sums)
      parts.push_back(sum->device_real_.to(sums.front()->device_real_.device()));
    const auto values = at::stack(parts).cpu().unbind();
    for (std::size_t i = 0; i < sums.size(); ++i) {
      sums[i]->real_ += values[i].item<double>();
      sums[i]->device_real_.reset();
    }
  }

  State saved() const {
    State state;
    state.set("whole", read_whole());
    state.set("real", read_real());
    return state;
  }

  /// `factor` is for sums that have no integers.
  void add_saved(const State& state, double factor = 1) {
    whole_ += state.get<std::int64_t>("whole");
    real_ += state.get<double>("real") * factor;
  }

 private:
  static torch::Dtype type_of_sum(const torch::Tensor& tensor) {
    require(tensor.defined(), "Accumulator: cannot add an undefined tensor");
    require(!tensor.is_complex(),
            "Accumulator: cannot add a complex tensor; add its real and imaginary parts");
    const bool whole = c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
    return whole ? torch::kLong : wide_float(tensor.device());
  }

  std::int64_t read_whole() const {
    return whole_ + (device_whole_.defined() ? device_whole_.item<std::int64_t>() : 0);
  }
  double read_real() const {
    return real_ + (device_real_.defined() ? device_real_.item<double>() : 0);
  }

  template <class T>
  static void add_on_device(torch::Tensor& sum, T& on_host, const torch::Tensor& term,
                            const torch::Scalar& factor, torch::Dtype dtype) {
    // Going on from the host's part makes a loaded sum round as the unbroken one does.
    if (!sum.defined()) {
      sum = at::full({}, on_host, term.options().dtype(dtype));
      on_host = 0;
    }
    sum = at::add(sum, term.to(sum.device()), factor);
  }

  std::int64_t whole_ = 0;
  double real_ = 0;
  torch::Tensor device_whole_;
  torch::Tensor device_real_;
};

}}}  // namespace torchloop::v1::detail
