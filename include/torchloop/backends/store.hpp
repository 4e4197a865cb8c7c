#pragma once

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <torchloop/backends/join_options.hpp>
#include <torchloop/distributed/group.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline std::chrono::milliseconds timeout_of(const JoinOptions& options) {
  return std::chrono::ceil<std::chrono::milliseconds>(options.timeout);
}

/// The key-value store at MASTER_ADDR through which processes find each other.
inline c10::intrusive_ptr<c10d::Store> open_store(const Place& place, const JoinOptions& options) {
  const char* address = std::getenv("MASTER_ADDR");
  const auto port = number_in_environment("MASTER_PORT").value_or(29500);
  require(address != nullptr, "join: set MASTER_ADDR to the machine of rank 0, since ",
          place.launcher, " does not; on one machine, to 127.0.0.1");
  require(port > 0 && port < 65536, "join: MASTER_PORT must be from 1 to 65535, got ", port);
  const char* agent = std::getenv("TORCHELASTIC_USE_AGENT_STORE");

  c10d::TCPStoreOptions settings;
  settings.port = static_cast<std::uint16_t>(port);
  settings.isServer = place.rank == 0 && (agent == nullptr || std::string_view(agent) != "True");
  settings.waitWorkers = false;
  settings.timeout = timeout_of(options);
  settings.multiTenant = true;
  // torchrun's store outlives a restart, and one process may join more than once.
  static std::atomic<int> joins;
  const auto prefix = text_of(
      "torchloop/", number_in_environment("TORCHELASTIC_RESTART_COUNT").value_or(0), '/', joins++);
  return c10::make_intrusive<c10d::PrefixStore>(
      prefix, c10::make_intrusive<c10d::TCPStore>(address, settings));
}

}}}  // namespace torchloop::v1::detail
