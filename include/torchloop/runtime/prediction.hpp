#pragma once

#include <torch/csrc/autograd/autograd.h>

#include <memory>
#include <torchloop/compile/compiler.hpp>
#include <torchloop/device/guard.hpp>
#include <torchloop/executors/cpu/executor.hpp>
#include <torchloop/executors/cuda/executor.hpp>
#include <torchloop/runtime/predicted.hpp>
#include <torchloop/runtime/predicting.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The state of a `Predictor`. Each call's inputs are copied to tensors of its own, so that a plan
/// depends on the number of rows alone.
class Prediction {
 public:
  Prediction(Predicted subject, const Tensors& example, const FindCapturer& find)
      : subject_(std::move(subject)) {
    require(!example.empty() &&
                std::ranges::all_of(example,
                                    [](const auto& x) { return x.defined() && x.numel() > 0; }),
            "Predictor: the example needs a tensor with values for each input");
    const auto weights = subject_.module ? weights_of(*subject_.module) : NamedTensors();
    device = (weights.empty() ? example.front() : weights.front().second).device();
    learn_rows_from(example);
    const auto mode = compile_switch();
    std::unique_ptr<Executor> executor;
    if (device.is_cpu()) executor = std::make_unique<CpuExecutor>(CpuPlan::Kernels::own);
    else if (auto capturer = find(device))
      executor = std::make_unique<GraphExecutor>(std::move(capturer));
    if (executor && mode != CompileSwitch::off)
      compiler_ = std::make_unique<Compiler>(std::move(executor), "predictor", mode,
                                             /*is_trusted=*/mode != CompileSwitch::check);
  }

  Tensors run(const Tensors& given, bool derives) {
    require_count(given.size());
    const bool is_one_row = given[0].defined() && given[0].sizes().size() == inputs[0].shape.size();
    const auto rows =
        is_one_row || !given[0].defined() || given[0].dim() == 0 ? 1 : given[0].size(0);
    for (std::size_t i = 0; i < given.size(); ++i) {
      const auto& [dtype, shape, size] = inputs[i];
      require(given[i].defined(), "Predictor: input ", i, " is undefined");
      const auto sizes = given[i].sizes();
      require(given[i].scalar_type() == dtype &&
                  (is_one_row ? sizes == shape
                              : !sizes.empty() && sizes[0] == rows && sizes.slice(1) == shape),
              "Predictor: input ", i, " must have ", rows, rows == 1 ? " row of " : " rows of ",
              dtype, c10::IntArrayRef(shape), ", as the example shows, and is ",
              given[i].scalar_type(), sizes);
    }
    make_room_for(rows);
    for (std::size_t i = 0; i < given.size(); ++i) copy_values(staged_[i], given[i]);
    Tensors results;
    compute(derives, [&](const Tensors& found) {
      for (const auto& one : found) {
        const auto sizes = one.sizes().slice(is_one_row ? 1 : 0);
        copy_values(results.emplace_back(
                        one.is_cpu() ? at::Tensor(at::detail::empty_cpu(sizes, one.scalar_type()))
                                     : at::empty(sizes, one.options())),
                    one);
      }
    });
    return results;
  }

  void run(std::span<const PlainMemory> given, std::span<const PlainMemory> wanted, bool derives) {
    require_count(given.size());
    require(wanted.size() <= outputs.size(), "Predictor: the model has ", outputs.size(),
            " outputs, and memory was given for ", wanted.size());
    const auto rows = static_cast<std::int64_t>(given[0].size) / inputs[0].size;
    for (std::size_t i = 0; i < given.size(); ++i)
      require_rows("input", i, given[i], inputs[i], rows);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      require_rows("output", i, wanted[i], derives ? slopes_ : outputs[i], rows);
      require(!wanted[i].is_const, "Predictor: the memory for output ", i, " is const");
    }
    if (rows == 0) return;
    make_room_for(rows);
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (device.is_cpu()) std::memcpy(staged_[i].data_ptr(), given[i].data, staged_[i].nbytes());
      else copy_values(staged_[i], tensor_on(given[i]));
    }
    compute(derives, [&](const Tensors& found) {
      for (std::size_t i = 0; i < wanted.size(); ++i) {
        require(found[i].numel() == static_cast<std::int64_t>(wanted[i].size) &&
                    found[i].scalar_type() == wanted[i].dtype,
                "Predictor: output ", i, " is ", found[i].scalar_type(), found[i].sizes(),
                ", whose rows are not like the example's");
        if (found[i].is_cpu())
          std::memcpy(wanted[i].data, found[i].const_data_ptr(), found[i].nbytes());
        else copy_values(tensor_on(wanted[i]), found[i]);
      }
    });
  }

  const std::shared_ptr<torch::nn::Module>& module() const { return subject_.module; }

  torch::Device device = torch::kCPU;
  std::vector<RowType> inputs, outputs;
  /// Called before each run, if it is set.
  std::function<void()> refresh;

 private:
  using Deliver = c10::function_ref<void(const Tensors&)>;

  /// A Jacobian takes a backward pass for each output, and a recording holds them all.
  static constexpr std::int64_t most_recorded_outputs = 64;

  static torch::Tensor tensor_on(const PlainMemory& memory) {
    return at::from_blob(memory.data, {static_cast<std::int64_t>(memory.size)}, memory.dtype);
  }

  /// Between tensors of one type and as many elements, of which `to` is contiguous.
  static void copy_values(const torch::Tensor& to, const torch::Tensor& from) {
    if (to.is_cpu() && from.is_cpu() && is_plain(from) && from.is_contiguous() && !from.is_neg() &&
        !from.is_conj() && to.numel() > 0 && ThreadMode::recording() == nullptr) {
      std::memcpy(to.data_ptr(), from.const_data_ptr(), to.nbytes());
      return;
    }
    const torch::NoGradGuard no_gradients;
    to.copy_(from.reshape(to.sizes()));
  }

  void require_count(std::size_t count) const {
    require(count == inputs.size(), "Predictor: the example has ", inputs.size(),
            " inputs, and this call ", count);
  }

  static void require_rows(const char* kind, std::size_t i, const PlainMemory& memory,
                           const RowType& row, std::int64_t rows) {
    require(memory.dtype == row.dtype && static_cast<std::int64_t>(memory.size) == rows * row.size,
            "Predictor: a row of ", kind, ' ', i, " is ", row.size, " of ", row.dtype,
            ", and the memory for ", rows, rows == 1 ? " row has " : " rows has ", memory.size,
            " of ", memory.dtype);
  }

  /// The example is a batch if the outputs have its rows, and otherwise one row.
  void learn_rows_from(Tensors example) {
    const c10::InferenceMode ordinary_tensors(false);
    for (auto& input : example) input = input.detach().to(device);
    std::string error = "its outputs do not have the inputs' rows in dimension 0";
    const auto is_batch = [&](const Tensors& batch) {
      const auto has_rows = [&](const torch::Tensor& x) {
        return x.dim() > 0 && x.size(0) == batch[0].size(0);
      };
      if (!std::ranges::all_of(batch, has_rows)) return false;
      try {
        const auto results = evaluate_first(batch);
        if (results.empty() || !std::ranges::all_of(results, has_rows)) return false;
        inputs = rows_of(batch);
        outputs = rows_of(results);
        return true;
      } catch (const c10::Error& failure) {
        error = failure.msg();
      } catch (const Failure& failure) {
        error = failure.what();
      }
      return false;
    };
    Tensors row;
    row.reserve(example.size());
    for (const auto& input : example) row.push_back(input.unsqueeze(0));
    // A vector is more often one row than a batch of numbers.
    const bool are_vectors =
        std::ranges::all_of(example, [](const auto& input) { return input.dim() <= 1; });
    const bool is_found = is_batch(are_vectors ? row : example);
    const auto first_error = error;
    require(is_found || is_batch(are_vectors ? example : row),
            "Predictor: the model does not run on the example: ", first_error);
    const auto elements = [](const std::vector<RowType>& rows) {
      std::int64_t count = 0;
      for (const auto& one : rows) count += c10::isFloatingType(one.dtype) ? one.size : 0;
      return count;
    };
    slopes_ = {
        at::kBool, {elements(outputs), elements(inputs)}, elements(outputs) * elements(inputs)};
    for (const auto& input : inputs)
      slopes_.dtype = c10::isFloatingType(input.dtype)
                          ? c10::promoteTypes(slopes_.dtype, input.dtype)
                          : slopes_.dtype;
    staged_.resize(inputs.size());
  }

  static std::vector<RowType> rows_of(const Tensors& batch) {
    std::vector<RowType> rows;
    rows.reserve(batch.size());
    for (const auto& one : batch)
      rows.push_back({one.scalar_type(), one.sizes().slice(1).vec(), one.numel() / one.size(0)});
    return rows;
  }

  /// A function's own modules cannot be put in eval mode, so this refuses one that is not.
  Tensors evaluate_first(Tensors batch) const {
    for (auto& input : batch) input = input.clone();
    if (subject_.module || !Interception::is_available())
      return evaluate(batch, /*with_gradients=*/false);
    const Interception watching([](const c10::OperatorHandle& op, torch::jit::Stack* stack) {
      const auto& name = op.schema().name();
      const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
      const bool drops = (name == "aten::bernoulli_" && op.schema().overload_name() == "float") ||
                         name == "aten::native_dropout",
                 updates =
                     (name == "aten::native_batch_norm" || name == "aten::cudnn_batch_norm") &&
                     arguments[5].toBool() && arguments[3].isTensor() &&
                     arguments[3].toTensor().defined();
      require(!drops && !updates, "it has ", drops ? "dropout" : "a norm",
              " in training mode. Call eval() on that module, or call it through its tl::Model");
      op.callBoxed(stack);
    });
    return evaluate(batch, /*with_gradients=*/false);
  }

  Tensors evaluate(const Tensors& batch, bool with_gradients) const {
    const torch::AutoGradMode gradients(with_gradients);
    const CurrentDevice current(device);
    const AutocastScope precision(device.type(), subject_.precision);
    Predicting scope;
    const auto evaluating = subject_.module ? Predicting::enter(subject_.module) : nullptr;
    auto results = subject_.function(batch);
    for (auto& result : results) {
      if (subject_.precision != Precision::fp32) result = at_least_float(result);
      result = result.resolve_conj().resolve_neg().contiguous();
    }
    if (auto* mode = ThreadMode::recording()) {
      // A plan follows a weight's values, but not a layer or a weight's memory that was replaced.
      mode->work.assumptions.push_back(
          unchanged([modules = std::move(scope.modules),
                     weights = std::move(scope.weights)](const auto& one) {
            for (const auto& module : modules) {
              for (const auto& child : children_of(*module))
                one(reinterpret_cast<std::intptr_t>(child.value().get()));
            }
            for (const auto& weight : weights)
              one(weight.has_storage()
                      ? reinterpret_cast<std::intptr_t>(weight.storage().unsafeGetStorageImpl()) +
                            weight.storage_offset()
                      : 0);
          }));
    }
    return results;
  }

  torch::Tensor jacobian(Tensors batch) const {
    const torch::AutoGradMode gradients(true);
    Tensors leaves, columns, lines;
    for (auto& input : batch) {
      if (input.is_floating_point())
        input = leaves.emplace_back(input.detach().requires_grad_()).clone();
    }
    const auto rows = batch[0].size(0);
    for (const auto& output : evaluate(batch, /*with_gradients=*/true)) {
      if (output.is_floating_point()) columns.push_back(output.reshape({rows, -1}));
    }
    const auto all = columns.size() == 1 ? columns[0] : at::cat(columns, 1);
    require(all.requires_grad(),
            "Predictor: no output has a derivative. The function must not turn gradients off, or "
            "detach its result");
    for (std::int64_t i = 0; i < all.size(1); ++i) {
      const auto seed = at::zeros_like(all);
      seed.select(1, i).fill_(1);
      const auto slopes = torch::autograd::grad({all}, leaves, {seed}, /*retain_graph=*/true,
                                                /*create_graph=*/false, /*allow_unused=*/true);
      for (std::size_t j = 0; j < leaves.size(); ++j)
        lines.push_back(
            (slopes[j].defined() ? slopes[j] : at::zeros_like(leaves[j])).reshape({rows, -1}));
    }
    return at::cat(lines, 1).view({rows, slopes_.shape[0], slopes_.shape[1]});
  }

  void make_room_for(std::int64_t rows) {
    for (std::size_t i = 0; i < inputs.size() && rows != rows_; ++i) {
      c10::DimVector sizes{rows};
      sizes.append(inputs[i].shape.begin(), inputs[i].shape.end());
      const c10::InferenceMode ordinary_tensors(false);
      if (rows <= most_rows_) staged_[i].unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
      else staged_[i] = at::empty(sizes, at::device(device).dtype(inputs[i].dtype));
    }
    most_rows_ = std::max(most_rows_, rows_ = rows);
  }

  /// `deliver` gets contiguous results, which last only until it returns.
  void compute(bool derives, Deliver deliver) {
    require(!derives || slopes_.size > 0,
            "Predictor: a Jacobian needs an input and an output of floating-point numbers");
    if (refresh) refresh();
    const auto results_of = [this, derives](const Tensors& batch) {
      const c10::InferenceMode ordinary_tensors(false);
      return derives ? Tensors{jacobian(batch)} : evaluate(batch, /*with_gradients=*/false);
    };
    if (!compiler_ || rows_ == 0 || ThreadMode::recording() != nullptr ||
        (derives && slopes_.shape[0] > most_recorded_outputs))
      return deliver(results_of(staged_));
    deliver_ = &deliver;
    std::optional<c10::InferenceMode> ordinary_tensors;
    if (c10::InferenceMode::is_enabled()) ordinary_tensors.emplace(false);
    Compiler::Key key{derives ? 1 : 0};
    compiler_->run(key, {staged_, /*are_lent=*/false, [&] {
                           return [this, results_of](const Tensors& batch) {
                             LateAction action{"its results"};
                             action.run = [this, results = action.keep(results_of(batch))] {
                               (*deliver_)(results);
                             };
                             ThreadMode::recording()->work.after.push_back(std::move(action));
                           };
                         }});
  }

  Predicted subject_;
  /// A row of the Jacobian.
  RowType slopes_{};
  /// Null where it runs as usual.
  std::unique_ptr<Compiler> compiler_;
  Tensors staged_;
  std::int64_t rows_ = -1, most_rows_ = -1;
  const Deliver* deliver_ = nullptr;
};

}}}  // namespace torchloop::v1::detail
