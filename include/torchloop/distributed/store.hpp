#pragma once

#include <chrono>
#include <cstdlib>
#include <numeric>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <torchloop/distributed/group.hpp>
#include <torchloop/distributed/join_options.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

inline std::chrono::milliseconds timeout_of(const JoinOptions& options) {
  return std::chrono::ceil<std::chrono::milliseconds>(options.timeout);
}

/// Rank 0's side of `meet`. Of a rank's arrivals it answers the latest, until that rank confirms.
inline std::string host_meeting(c10d::Store& store, const Place& place,
                                const JoinOptions& options) {
  auto meeting = text_of("meeting/", store.add("meetings", 1));
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::int64_t> missing(static_cast<std::size_t>(place.size - 1));
  std::iota(missing.begin(), missing.end(), 1);
  while (!missing.empty()) {
    require(std::chrono::steady_clock::now() - start < options.timeout, "join: ", missing.size(),
            " of ", place.size, " processes did not come within the timeout of ",
            options.timeout.count(), " s; the first is rank ", missing.front());
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    std::erase_if(missing, [&](std::int64_t rank) {
      if (store.check({text_of(meeting, "/here/", rank)})) return true;
      const auto arrival = store.add(text_of("arrivals/", rank), 0);
      store.set(text_of("welcome/", rank, '/', arrival), meeting);
      return false;
    });
  }
  store.set(meeting + "/all", "");
  return meeting;
}

/// Waits for all processes, and returns a name for their keys that no earlier meeting had.
///
/// torchrun's store outlives a restart, and its agents count restarts differently. So each process
/// numbers its own arrival, and waits under a key that nobody could have written before that.
inline std::string meet(c10d::Store& store, const Place& place, const JoinOptions& options) {
  if (place.rank == 0) return host_meeting(store, place, options);
  const auto arrival = store.add(text_of("arrivals/", place.rank), 1);
  auto meeting = store.get_to_str(text_of("welcome/", place.rank, '/', arrival));
  store.set(text_of(meeting, "/here/", place.rank), "");
  store.wait({meeting + "/all"});
  return meeting;
}

/// An empty part of the key-value store at MASTER_ADDR, once all processes have come to it.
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
  try {
    const auto store = c10::make_intrusive<c10d::PrefixStore>(
        "torchloop", c10::make_intrusive<c10d::TCPStore>(address, settings));
    return c10::make_intrusive<c10d::PrefixStore>(meet(*store, place, options), store);
  } catch (const c10::DistError& error) {
    fail("join: the processes did not meet at ", address, ':', port, " within the timeout of ",
         options.timeout.count(), " s: ", error.msg());
  }
}

}}}  // namespace torchloop::v1::detail
