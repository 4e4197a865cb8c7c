#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <torchloop/core/failure.hpp>

// What a launcher's variables say of this process.

namespace torchloop { inline namespace v1 { namespace detail {

/// A process's place among those of a job.
struct Place {
  std::int64_t rank = 0;
  /// 0 where the launcher does not say, and only MPI knows.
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
  static constexpr std::array<Variables, 8> launchers{{
      {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"},
      {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
      {"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
      {"mpiexec", "PALS_RANKID", nullptr, "PALS_LOCAL_RANKID"},
      {"aprun", "ALPS_APP_PE", nullptr, "PALS_LOCAL_RANKID"},
      {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
      {"mpiexec", "PMI_RANK", nullptr, "PMI_LOCAL_RANK"},
      {"mpiexec", "PMIX_RANK", nullptr, "PMI_LOCAL_RANK"},
  }};
  for (const auto& names : launchers) {
    const bool tells_size = names.size != nullptr;
    if (tells_size && std::getenv(names.size) == nullptr) continue;
    const auto size = tells_size ? number_in_environment(names.size) : 0;
    const auto rank = number_in_environment(names.rank);
    if (!size || !rank) continue;
    if (tells_size)
      require(*rank < *size, "join: ", names.rank, " is ", *rank, ", but ", names.size, " is ",
              *size);
    auto local_rank = number_in_environment(names.local_rank);
    if (!local_rank) local_rank = number_in_environment("SLURM_LOCALID");
    return {*rank, *size, local_rank.value_or(*rank), names.launcher};
  }
  return {};
}

}}}  // namespace torchloop::v1::detail
