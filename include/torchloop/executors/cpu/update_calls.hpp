#pragma once

#include <torchloop/executors/cpu/direct_call.hpp>
#include <torchloop/executors/cpu/lane_targets.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Does the calls of LibTorch's fused optimizers on a small model by the lane kernels, since
/// setting one of those calls up takes longer than its arithmetic.
class UpdateCall {
 public:
  /// Empty for any other call.
  static DirectCall of(const Node& node, const Trace& trace) {
    const UpdateCall call(node, trace);
    const auto name = c10::toString(node.op()->operator_name());
    if (name == "aten::_foreach_add_.Scalar") return call.counting();
    const bool is_sgd = name == "aten::_fused_sgd_.tensor_lr",
               decouples = name == "aten::_fused_adamw_.tensor_lr";
    if ((!is_sgd && !decouples && name != "aten::_fused_adam_.tensor_lr") || !call.suits())
      return {};
    return is_sgd ? call.sgd() : call.is_set("amsgrad") ? nullptr : call.adam(decouples);
  }

 private:
  /// LibTorch's kernels share more than this among the threads.
  static constexpr std::int64_t most_elements = 1 << 18;

  /// A tensor's first element.
  struct Place {
    void* in(void* const* bases) const { return static_cast<char*>(bases[buffer]) + byte; }

    double read(void* const* bases) const {
      return dtype == at::kFloat ? *static_cast<float*>(in(bases))
                                 : *static_cast<double*>(in(bases));
    }

    std::size_t buffer;
    std::int64_t byte, elements;
    torch::Dtype dtype;
  };

  UpdateCall(const Node& node, const Trace& trace) : node_(node), trace_(trace) {}

  const Operand& argument(const char* name) const {
    return node_.inputs.at(
        static_cast<std::size_t>(node_.op()->schema().argumentIndexWithName(name).value_or(-1)));
  }

  double number(const char* name) const { return argument(name).constant.toScalar().toDouble(); }
  bool is_set(const char* name) const { return argument(name).constant.toBool(); }

  /// Those of a list, of one tensor, or of none.
  std::vector<Place> places(const char* name) const {
    std::vector<Place> all;
    argument(name).for_each_slot([&](Slot slot) {
      const auto& view = trace_.views[slot];
      all.push_back({view.buffer,
                     view.offset * static_cast<std::int64_t>(c10::elementSize(view.dtype)),
                     view.numel(), view.dtype});
    });
    return all;
  }

  bool suits() const {
    const auto weights = places("self");
    std::int64_t elements = 0;
    for (const auto& weight : weights) elements += weight.elements;
    bool is_plain = places("lr").size() == 1 && places("grad_scale").empty() && !is_set("maximize");
    trace_.for_each_use(node_, [&](const View& view, bool is_written) {
      is_plain = is_plain && (view.dtype == at::kFloat || view.dtype == at::kDouble) &&
                 (!is_written || view.dtype == weights.front().dtype);
    });
    return is_plain && elements <= most_elements;
  }

  DirectCall counting() const {
    const auto counts = places("self");
    const auto is_count = [](const Place& place) {
      return place.elements == 1 && place.dtype == at::kFloat;
    };
    if (!std::ranges::all_of(counts, is_count)) return {};
    return [counts, more = static_cast<float>(number("scalar"))](void* const* bases) {
      for (const auto& count : counts) *static_cast<float*>(count.in(bases)) += more;
    };
  }

  /// 1 - e^x, which is 1 for most of a run.
  static double correction(double x) { return x < -40 ? 1 : -std::expm1(x); }

  DirectCall adam(bool decouples) const {
    const double decay = number("weight_decay");
    return [step = AdamStep{number("beta1"), number("beta2"), number("eps"), 0, 0, 1,
                            decouples ? 0 : decay},
            log_beta1 = std::log(number("beta1")), log_beta2 = std::log(number("beta2")),
            decay = decouples ? decay : 0, weights = places("self"), gradients = places("grads"),
            means = places("exp_avgs"), squares = places("exp_avg_sqs"),
            counts = places("state_steps"), rate = places("lr").front(),
            skip = places("found_inf")](void* const* bases) mutable {
      if (!skip.empty() && skip.front().read(bases) == 1) return;
      const double lr = rate.read(bases);
      step.decay = 1 - lr * decay;
      const auto kernel = lane_kernels(weights.front().dtype).adam;
      double count = -1;  // which most weights have in common
      for (std::size_t i = 0; i < weights.size(); ++i) {
        if (const double own = counts[i].read(bases); own != std::exchange(count, own)) {
          step.size = lr / correction(log_beta1 * count);
          step.second_correction = 1 / std::sqrt(correction(log_beta2 * count));
        }
        kernel(step, weights[i].in(bases), gradients[i].in(bases), means[i].in(bases),
               squares[i].in(bases), weights[i].elements);
      }
    };
  }

  DirectCall sgd() const {
    return [step = SgdStep{0, number("momentum"), number("dampening"), number("weight_decay"),
                           is_set("nesterov"), is_set("is_first_step")},
            weights = places("self"), gradients = places("grads"),
            velocities = places("momentum_buffer_list"), rate = places("lr").front(),
            skip = places("found_inf")](void* const* bases) mutable {
      if (!skip.empty() && skip.front().read(bases) == 1) return;
      step.lr = rate.read(bases);
      for (std::size_t i = 0; i < weights.size(); ++i) {
        lane_kernels(weights[i].dtype)
            .sgd(step, weights[i].in(bases), gradients[i].in(bases),
                 velocities.empty() ? nullptr : velocities[i].in(bases), weights[i].elements);
      }
    };
  }

  const Node& node_;
  const Trace& trace_;
};

}}}  // namespace torchloop::v1::detail
