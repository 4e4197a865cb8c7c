#pragma once

#include "c/network.hpp"

namespace bindings {

/// The arrays of one call, as torchloop.h takes them.
struct GivenBatch {
  const tl_array* x;
  int inputs;
  const tl_array* y;
  int targets;
};

/// Checks a host's arrays against a model and its loss, and makes them a batch.
class BatchReader {
 public:
  BatchReader(Network& network, bool classifies) : network_(network), classifies_(classifies) {}

  /// The inputs, and then the targets. They lie on the host's memory wherever that can be.
  const Tensors& read(const GivenBatch& given) {
    arrays_.clear();
    if (moves_batch_to(given)) return batch_;
    latest_.clear();
    append(arrays_, given.x, given.inputs, "input");
    append(arrays_, given.y, given.targets, "target");
    const auto count =
        network_.has_own_loss ? arrays_.size() : static_cast<std::size_t>(given.inputs);
    const auto rows = network_.require_inputs(arrays_, count);
    const auto* outputs =
        network_.has_own_loss ? nullptr : &network_.predictor_for(arrays_).outputs();
    require(outputs == nullptr || given.targets == std::ssize(*outputs), "the model has ",
            outputs != nullptr ? outputs->size() : 0, " outputs, and was given ", given.targets,
            " targets");
    batch_.resize(arrays_.size());
    bool is_plain = rows > 0;
    for (std::size_t i = 0; i < arrays_.size(); ++i) {
      auto& array = arrays_[i];
      const auto dtype =
          i < count ? network_.inputs[i].dtype : require_target(array, (*outputs)[i - count], rows);
      batch_[i] = array.read(dtype, network_.device);
      const bool has_classes = i >= count && dtype == at::kLong && rows > 0 && classifies_;
      if (has_classes) require_classes(array, batch_[i], (*outputs)[i - count].shape[0]);
      is_plain = is_plain && !has_classes && array.is_plain(dtype);
    }
    if (is_plain) {
      latest_.assign(given.x, given.x + given.inputs);
      latest_.insert(latest_.end(), given.y, given.y + given.targets);
      latest_inputs_ = given.inputs;
    }
    return batch_;
  }

  /// After the last use of the batch, and before the host's call returns.
  void release() const {
    for (const auto& array : arrays_) array.release(network_.device);
  }

 private:
  static bool are_alike(const tl_array& a, const tl_array& b) {
    bool same = a.type == b.type && a.rank == b.rank && a.in_fortran_order == b.in_fortran_order &&
                a.on_device == b.on_device;
    for (int i = 0; same && i < a.rank; ++i)
      same = a.shape[i] == b.shape[i] && a.strides[i] == b.strides[i];
    return same;
  }

  /// Arrays that differ from the latest ones only in their addresses need no checks, and no new
  /// tensors. Returns false for any others.
  [[gnu::flatten]] bool moves_batch_to(const GivenBatch& given) const {
    if (latest_.empty() || given.inputs != latest_inputs_ ||
        given.targets != std::ssize(latest_) - latest_inputs_ ||
        (given.inputs > 0 && given.x == nullptr) || (given.targets > 0 && given.y == nullptr))
      return false;
    for (int i = 0; const auto& tensor : batch_) {
      const auto& array = i < given.inputs ? given.x[i] : given.y[i - given.inputs];
      const auto& storage = tensor.storage();
      // A plan holds the storage too. Anything else that does would see it move.
      if (!are_alike(array, latest_[static_cast<std::size_t>(i++)]) || array.data == nullptr ||
          storage.resizable() || storage.use_count() > 2)
        return false;
      storage.set_data_ptr_noswap({array.data, at::kCPU});
    }
    return true;
  }

  /// Returns the type that the loss takes.
  torch::Dtype require_target(Array& target, const tl::RowType& output, std::int64_t rows) const {
    const bool has_classes =
        classifies_ && !c10::isFloatingType(target.dtype) && !output.shape.empty();
    target.check(has_classes || !classifies_ || output.shape.empty() ||
                     target.size != rows * output.size / output.shape[0] ||
                     target.size == rows * output.size,
                 "has real numbers, and classes must be integers");
    target.require_rows(c10::IntArrayRef(output.shape).slice(has_classes ? 1 : 0), rows);
    return has_classes ? at::kLong : output.dtype;
  }

  static void require_classes(const Array& target, const torch::Tensor& values,
                              std::int64_t classes) {
    target.check(((values.clamp(0, classes - 1) == values) | (values == -100)).all().item<bool>(),
                 "must have classes from 0 to ", classes - 1, ", or -100 for none");
  }

  Network& network_;
  bool classifies_;
  Arrays arrays_;
  Tensors batch_;
  /// The arrays of `batch_`, if it lies on their memory, and how many of them are inputs.
  std::vector<tl_array> latest_;
  int latest_inputs_ = 0;
};

}  // namespace bindings
