#pragma once

#include <mpi.h>
#include <torch/torch.h>

#include <optional>
#include <stdexcept>
#include <torchloop/torchloop.hpp>

namespace example {

/// Heat on a periodic square grid, whose rows are split among the processes of a communicator. As
/// a stream's source, it gives this process's rows, and their change over the next few steps.
class HeatSolver {
 public:
  static constexpr std::int64_t side = 48;
  /// The steps between two samples. Heat moves a cell a step, so this is also the halo's width.
  static constexpr std::int64_t steps = 4;

  explicit HeatSolver(MPI_Comm communicator) : communicator_(communicator) {
    MPI_Comm_rank(communicator, &rank_);
    MPI_Comm_size(communicator, &size_);
    if (side / size_ < steps)
      throw std::runtime_error("the grid has room for 12 processes at most");
    field_ =
        torch::zeros({side * (rank_ + 1) / size_ - side * rank_ / size_, side}, torch::kDouble);
  }

  std::optional<torchloop::Batch> next(torch::Generator& generator) {
    // Hot and cold spots keep the field from going flat.
    field_ += torch::randn(field_.sizes(), generator, torch::kDouble) *
              (torch::rand(field_.sizes(), generator) < 0.05);
    const auto before = with_halo();
    auto after = before;
    for (std::int64_t i = 0; i < steps; ++i) after = diffuse(after);
    const auto change = after - std::exchange(field_, after);
    ++samples_;
    return torchloop::Batch{before.unsqueeze(0).to(torch::kFloat),
                            change.unsqueeze(0).to(torch::kFloat)};
  }

  std::int64_t steps_taken() const { return samples_ * steps; }

  void save(torchloop::State& state) const {
    state.set("field", field_);
    state.set("samples", samples_);
  }

  void load(const torchloop::State& state) {
    if (state.get("field").sizes() != field_.sizes())
      throw std::runtime_error("the solver was saved on another number of processes");
    field_ = state.get("field").clone();
    samples_ = state.get<std::int64_t>("samples");
  }

 private:
  /// One explicit step, which uses up the outermost cells.
  static torch::Tensor diffuse(const torch::Tensor& u) {
    const auto shifted = [&](std::int64_t down, std::int64_t right) {
      return u.narrow(0, 1 + down, u.size(0) - 2).narrow(1, 1 + right, u.size(1) - 2);
    };
    return shifted(0, 0) + 0.2 * (shifted(-1, 0) + shifted(1, 0) + shifted(0, -1) + shifted(0, 1) -
                                  4 * shifted(0, 0));
  }

  /// Sends rows to the process `direction` further on, and returns those from the other side.
  torch::Tensor pass_on(const torch::Tensor& rows, int direction) const {
    auto passed = rows.clone();
    MPI_Sendrecv_replace(passed.data_ptr(), static_cast<int>(passed.numel()), MPI_DOUBLE,
                         (rank_ + direction + size_) % size_, 0,
                         (rank_ - direction + size_) % size_, 0, communicator_, MPI_STATUS_IGNORE);
    return passed;
  }

  torch::Tensor with_halo() const {
    const auto above = pass_on(field_.slice(0, -steps), 1);
    const auto below = pass_on(field_.slice(0, 0, steps), -1);
    const auto rows = torch::cat({above, field_, below});
    return torch::cat({rows.slice(1, -steps), rows, rows.slice(1, 0, steps)}, 1);
  }

  MPI_Comm communicator_;
  int rank_ = 0, size_ = 1;
  torch::Tensor field_;
  std::int64_t samples_ = 0;
};

}  // namespace example
