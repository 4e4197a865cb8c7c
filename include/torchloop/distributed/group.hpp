#pragma once

#include <torch/types.h>

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <torchloop/core/access.hpp>
#include <torchloop/core/failure.hpp>
#include <torchloop/distributed/communicator.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

/// A process's place among those of a job.
struct Place {
  std::int64_t rank = 0;
  std::int64_t size = 1;
  std::int64_t local_rank = 0;
  std::string_view launcher{};
};

inline std::optional<std::int64_t> number_in_environment(const char* name) {
  const char* found = std::getenv(name);
  if (found == nullptr || *found == '\0') return std::nullopt;
  const std::string_view text = found;
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require(error == std::errc() && end == text.data() + text.size() && number >= 0,
          "join: the variable ", name, " must be a whole number, got \"", text, '"');
  return number;
}

inline Place launched_place() {
  struct Variables {
    const char *launcher, *rank, *size, *local_rank;
  };
  // The inner launcher first: torchrun and mpirun also run inside a SLURM job.
  static constexpr std::array<Variables, 4> launchers{{
      {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"},
      {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
      {"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
      {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
  }};
  for (const auto& names : launchers) {
    if (std::getenv(names.size) == nullptr) continue;
    const auto size = number_in_environment(names.size);
    const auto rank = number_in_environment(names.rank);
    if (!size || !rank) continue;
    require(*rank < *size, "join: ", names.rank, " is ", *rank, ", but ", names.size, " is ",
            *size);
    auto local_rank = number_in_environment(names.local_rank);
    if (!local_rank) local_rank = number_in_environment("SLURM_LOCALID");
    return {*rank, *size, local_rank.value_or(*rank), names.launcher};
  }
  return {};
}

struct GroupState {
  Place place{};
  /// Called with the runtime's device, which decides the transport. Empty for a group of one.
  std::function<std::shared_ptr<Communicator>(torch::Device)> connect{};
};

}  // namespace detail

/// The processes that train one model together. Made by `join` or `alone`.
class Group {
 public:
  /// This process's number, from 0.
  std::int64_t rank() const { return state_.place.rank; }
  /// The number of processes.
  std::int64_t size() const { return state_.place.size; }

 private:
  friend detail::Access;
  explicit Group(detail::GroupState state) : state_(std::move(state)) {}
  detail::GroupState state_;
};

/// A group of one, for a process that a launcher started among others and that trains by itself.
inline Group alone() { return detail::Access::make<Group>(detail::GroupState{}); }

}}  // namespace torchloop::v1
