#pragma once

#include <algorithm>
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

/// The variables in which a launcher gives a place. Some give no size.
struct LauncherVariables {
  std::optional<Place> read() const {
    const bool tells_size = size != nullptr;
    if (tells_size && std::getenv(size) == nullptr) return std::nullopt;
    const auto processes = tells_size ? number_in_environment(size) : 0;
    const auto own = number_in_environment(rank);
    if (!processes || !own) return std::nullopt;
    if (tells_size)
      require(*own < *processes, "join: ", rank, " is ", *own, ", but ", size, " is ", *processes);
    auto local = number_in_environment(local_rank);
    if (!local) local = number_in_environment("SLURM_LOCALID");
    return Place{*own, *processes, local.value_or(*own), launcher};
  }

  const char *launcher, *rank, *size, *local_rank;
};

/// From MPI's launchers and SLURM's. The inner one comes first: mpirun also runs in a SLURM job.
inline std::optional<Place> place_from_mpi_or_slurm() {
  static constexpr std::array<LauncherVariables, 7> launchers{{
      {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
      {"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
      {"mpiexec", "PALS_RANKID", nullptr, "PALS_LOCAL_RANKID"},
      {"aprun", "ALPS_APP_PE", nullptr, "PALS_LOCAL_RANKID"},
      {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
      {"mpiexec", "PMI_RANK", nullptr, "PMI_LOCAL_RANK"},
      {"mpiexec", "PMIX_RANK", nullptr, "PMI_LOCAL_RANK"},
  }};
  for (const auto& variables : launchers) {
    if (const auto place = variables.read()) return place;
  }
  return std::nullopt;
}

/// RANK and WORLD_SIZE are torchrun's, which may run inside another launcher. But scripts and
/// container images set them too, and all processes of that other launcher then inherit one rank.
inline Place launched_place() {
  const auto by_torchrun = LauncherVariables{"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"}.read();
  const auto other = place_from_mpi_or_slurm();
  if (!by_torchrun) {
    const auto size = number_in_environment("WORLD_SIZE").value_or(1);
    require(size <= 1 || (other && other->size != 1), "join: WORLD_SIZE is ", size,
            ", but RANK is not set, so each process would train as the first. Set RANK to each "
            "one's number, or unset WORLD_SIZE");
    return other.value_or(Place());
  }
  if (!other) return *by_torchrun;
  if (std::getenv("TORCHELASTIC_RUN_ID") == nullptr)
    return by_torchrun->size == 1 || by_torchrun->size == other->size ? *other : *by_torchrun;
  require(by_torchrun->size >= other->size, "join: ", other->launcher, " started ", other->size,
          " processes, but torchrun's WORLD_SIZE is ", by_torchrun->size,
          ". Unset RANK and WORLD_SIZE if they are inherited, or give torchrun --nnodes");
  return *by_torchrun;
}

}}}  // namespace torchloop::v1::detail
