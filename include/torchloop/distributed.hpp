#pragma once

#include <memory>
#include <torchloop/core/macros.hpp>
#include <torchloop/core/number.hpp>
#include <torchloop/distributed/group.hpp>
#include <torchloop/distributed/join_options.hpp>

// The CMake target torchloop::distributed defines these for the engines that it finds.
#ifdef TORCHLOOP_WITH_MPI
#include <torchloop/distributed/mpi.hpp>
#endif
#ifdef TORCHLOOP_WITH_NCCL
#include <torchloop/distributed/nccl.hpp>
#endif

namespace torchloop { inline namespace v1 {

namespace detail {

inline void check(const JoinOptions& options) {
  const auto seconds = options.timeout.count();
  require(seconds > 0 && seconds <= 1e9, "join: timeout must be above 0 and at most 1e9 s, got ",
          seconds);
}

inline namespace TORCHLOOP_JOIN_NAMESPACE {

inline Place whole_place([[maybe_unused]] const JoinOptions& options) {
  const auto launched = launched_place();
  if (launched.size > 0) return launched;
#ifdef TORCHLOOP_WITH_MPI
  return place_in_world(launched, options);
#else
  require(launched.rank == 0, "join: ", launched.launcher,
          " does not say how many processes it started, so they need MPI. "
          "Install it, and link torchloop::distributed");
  return {};
#endif
}

inline std::shared_ptr<Communicator> connect(const Place& place, torch::Device device,
                                             [[maybe_unused]] const JoinOptions& options) {
  if (device.is_cuda()) {
#ifdef TORCHLOOP_WITH_NCCL
    return std::make_shared<NcclCommunicator>(place, device, options);
#else
    fail(
        "join: several GPUs need NCCL. Install its headers (nccl on conda-forge, or PyTorch's "
        "wheel), and link torchloop::distributed");
#endif
  }
  require(place.launcher != "torchrun", "join: on ", device.type(),
          " the processes talk through "
          "MPI, so start them with mpirun and not with torchrun, and leave its variables RANK and "
          "WORLD_SIZE unset");
#ifdef TORCHLOOP_WITH_MPI
  place_in_world(place, options);
  require_thread_level_for(device);
  return std::make_shared<MpiCommunicator>(MPI_COMM_WORLD, options);
#else
  fail("join: several processes on ", device.type(),
       " need MPI. Install it (openmpi on "
       "conda-forge, libopenmpi-dev on Debian), and link torchloop::distributed");
#endif
}

}  // namespace TORCHLOOP_JOIN_NAMESPACE

}  // namespace detail

inline namespace TORCHLOOP_JOIN_NAMESPACE {

/// The processes that `mpirun`, `mpiexec`, `torchrun` or `srun` started; without a launcher, this
/// one alone. They talk through NCCL on CUDA, and otherwise through MPI.
inline Group join(const JoinOptions& options = {}) {
  detail::check(options);
  const auto place = detail::whole_place(options);
  return detail::Access::make<Group>(detail::GroupState{
      place, [=](torch::Device device) { return detail::connect(place, device, options); }});
}

#ifdef TORCHLOOP_WITH_MPI
/// The processes of a communicator that the program lends. They talk through MPI on any device.
/// The program initializes and finalizes MPI itself.
inline Group join(MPI_Comm communicator, const JoinOptions& options = {}) {
  detail::check(options);
  detail::require(detail::mpi_is_running(), "join: call MPI_Init before lending a communicator");
  detail::require(communicator != MPI_COMM_NULL, "join: the communicator is MPI_COMM_NULL");
  // First, since it can throw at the timeout, where `place_in` must end the host program.
  const std::shared_ptr<detail::Communicator> engine =
      std::make_shared<detail::MpiCommunicator>(communicator, options);
  auto place = detail::place_in(communicator, options);
  // Two communicators on one machine must not both take its first device.
  if (const auto launched = detail::launched_place();
      launched.size > 1 || std::getenv("PALS_LOCAL_RANKID") != nullptr) {
    place.local_rank = launched.local_rank;
  }
  return detail::Access::make<Group>(
      detail::GroupState{place, [shared = engine](torch::Device device) {
                           detail::require_thread_level_for(device);
                           return shared;
                         }});
}
#endif

}  // namespace TORCHLOOP_JOIN_NAMESPACE

}}  // namespace torchloop::v1
