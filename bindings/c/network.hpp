#pragma once

#include <deque>
#include <torchloop/exported.hpp>

#include "c/arrays.hpp"
#include "c/own_random.hpp"
#include "c/settings.hpp"

namespace bindings {

/// An archive's model in a runtime, which predicts on a host's arrays.
class Network {
 public:
  static constexpr auto name = "predictor";

  Network(const tl::Runtime& rt, const char* path, const Settings& settings)
      : model(rt.model("net", loaded(path))),
        inputs(model->input_types()),
        device(rt.device()),
        has_own_loss(settings.loss == "model") {
    for (std::size_t i = 0; i < inputs.size(); ++i)
      require(!inputs[i].shape.empty(), "the input \"", model->input_names()[i], "\" of ", path,
              " has no dimension of rows");
    require(!inputs.empty(), path, " has no input");
    if (!settings.weights.empty()) tl::load_weights(model, settings.weights);
  }

  /// Checks the first arrays against the model's inputs, and returns their number of rows.
  std::int64_t require_inputs(Arrays& arrays, std::size_t count) const {
    if (count != inputs.size())
      fail("the model takes ", inputs.size(), " inputs (", c10::Join(", ", model->input_names()),
           "), and was given ", count);
    auto rows = inputs[0].shape[0];
    for (std::size_t i = 0; i < count; ++i) {
      const auto& [dtype, shape] = inputs[i];
      arrays[i].check(c10::isFloatingType(dtype) || !c10::isFloatingType(arrays[i].dtype),
                      "has real numbers, and the model takes integers there");
      rows = arrays[i].require_rows(c10::IntArrayRef(shape).slice(1),
                                    arrays[i].size == 0 && i == 0 ? -1 : rows);
    }
    return rows;
  }

  /// For inputs that were checked.
  const tl::Predictor& predictor_for(const Arrays& arrays) {
    for (const auto& predictor : predictors_) {
      const auto is_alike = [](const tl::RowType& row, const Array& array) {
        return same_sizes(array.row_shape(), row.shape);
      };
      if (std::equal(predictor.inputs().begin(), predictor.inputs().end(), arrays.begin(),
                     is_alike))
        return predictor;
    }
    if (predictors_.size() == most_shapes) predictors_.pop_front();
    // Making one runs the model. A resumed run does that at another time, so it must draw nothing.
    const auto paused = OwnRandom::pause_trainers();
    auto generator = at::globalContext().defaultGenerator(device);
    const auto back =
        c10::make_scope_exit([&, state = generator.get_state()] { generator.set_state(state); });
    const auto outputs = [net = model, first = has_own_loss ? 1 : 0](const Tensors& batch) {
      const auto all = net(batch);
      return Tensors(all.begin() + first, all.end());
    };
    return predictors_.emplace_back(outputs, example_like(&arrays));
  }

  /// Zeros, in the shapes of the arrays or else of the latest prediction's.
  Tensors example_like(const Arrays* arrays) const {
    Tensors example;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      auto shape = inputs[i].shape;
      for (std::size_t d = 0; d < shape.size(); ++d) {
        if (shape[d] >= 0) continue;
        shape[d] = d == 0                ? 2
                   : arrays != nullptr   ? (*arrays)[i].shape[d]
                   : predictors_.empty() ? 16
                                         : predictors_.back().inputs()[i].shape[d - 1];
      }
      example.push_back(at::zeros(shape, at::device(device).dtype(inputs[i].dtype)));
    }
    return example;
  }

  void predict(const tl_array* x, int input_count, const tl_array* y, int output_count) {
    Arrays in, out;
    append(in, x, input_count, "input");
    append(out, y, output_count, "output");
    const auto rows = require_inputs(in, in.size());
    const auto& predictor = predictor_for(in);
    const auto& outputs = predictor.outputs();
    require(!out.empty() && out.size() <= outputs.size(), "the model has ", outputs.size(),
            " outputs, and was given ", out.size(), " arrays for them");
    bool are_plain = true;
    c10::SmallVector<tl::PlainMemory, 8> memory;
    for (std::size_t i = 0; i < in.size(); ++i) {
      are_plain = are_plain && in[i].is_plain(inputs[i].dtype);
      memory.push_back(in[i].memory());
    }
    for (std::size_t i = 0; i < out.size(); ++i) {
      require_result(out[i], outputs[i], rows);
      are_plain = are_plain && out[i].is_plain(outputs[i].dtype);
      memory.push_back(out[i].memory());
    }
    if (rows == 0) return;
    if (are_plain)
      return predictor.run({memory.data(), in.size()}, {memory.data() + in.size(), out.size()});
    const auto results = predictor(read(in));
    for (const auto& array : in) array.release(device);
    for (std::size_t i = 0; i < out.size(); ++i) out[i].write(results[i], device);
  }

  void jacobian(const tl_array* x, int input_count, const tl_array* slopes) {
    Arrays in, out;
    append(in, x, input_count, "input");
    append(out, slopes, 1, "Jacobian");
    const auto rows = require_inputs(in, in.size());
    const auto& predictor = predictor_for(in);
    const auto reals = [](const std::vector<tl::RowType>& types) {
      std::int64_t count = 0;
      for (const auto& type : types) count += c10::isFloatingType(type.dtype) ? type.size : 0;
      return count;
    };
    require_result(out[0], {at::kFloat, {reals(predictor.outputs()), reals(predictor.inputs())}},
                   rows);
    if (rows == 0) return;
    const auto result = predictor.jacobian(read(in));
    for (const auto& array : in) array.release(device);
    out[0].write(result, device);
  }

  /// The model's inputs, from the first arrays.
  Tensors read(const Arrays& arrays) const {
    Tensors tensors;
    tensors.reserve(inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i)
      tensors.push_back(arrays[i].read(inputs[i].dtype, device));
    return tensors;
  }

  tl::Model<tl::Exported> model;
  std::vector<tl::InputType> inputs;
  torch::Device device;
  /// Then the model's first output is left out of predictions.
  bool has_own_loss;

 private:
  /// Where sizes other than the rows vary, each set of them has a predictor.
  static constexpr std::size_t most_shapes = 16;

  static tl::Exported loaded(const char* path) {
    require(path != nullptr, "the model's path is null");
    return tl::Exported(path);
  }

  static void require_result(Array& array, const tl::RowType& type, std::int64_t rows) {
    array.check(c10::isFloatingType(array.dtype) || !c10::isFloatingType(type.dtype),
                "has integers, and the model gives real numbers there");
    array.require_rows(type.shape, rows);
  }

  std::deque<tl::Predictor> predictors_;
};

}  // namespace bindings
