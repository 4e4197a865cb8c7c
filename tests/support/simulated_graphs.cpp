#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <cstring>

#include "tests/support/simulated_hardware.hpp"

// The simulated device's graphs.

namespace simulated {
namespace {

using hardware::machine;

struct Graph final : torchloop::detail::DeviceGraph {
  /// As after LibTorch 2.11, whichever other graphs use that workspace.
  ~Graph() override { machine().workspaces.erase(recording.stream); }

  void replay() override {
    const auto workspace = machine().workspaces.find(recording.stream);
    TORCH_CHECK(recording.workspace == 0 || (workspace != machine().workspaces.end() &&
                                             workspace->second == recording.workspace),
                "a replay used a freed workspace");
    for (const auto& [data, born] : recording.borrowed) {
      const auto block = machine().blocks.find(data);
      TORCH_CHECK(block != machine().blocks.end() && block->second.born == born,
                  "a replay used a freed tensor");
    }
    const at::AutoDispatchBelowADInplaceOrView plain;
    ++counters().replays;
    for (const auto& operation : recording.operations) operation();
  }

  hardware::Recording recording;
};

/// At the scope's end, memory and generators are as they were, and new blocks hold garbage.
auto taken_back() {
  std::map<std::int64_t, std::string> before;
  for (const auto& [data, block] : machine().blocks) {
    before[block.born].assign(static_cast<const char*>(data), block.bytes);
  }
  std::vector<std::pair<at::Generator, at::Tensor>> random;
  for (const auto& generator :
       {at::detail::getDefaultCPUGenerator(), hardware::generator(0), hardware::generator(1)}) {
    random.emplace_back(generator, generator.get_state());
  }
  return c10::make_scope_exit([before, random]() mutable {
    for (const auto& [data, block] : machine().blocks) {
      if (before.contains(block.born))
        before[block.born].copy(static_cast<char*>(data), block.bytes);
      else std::memset(data, 0xff, block.bytes);
    }
    for (auto& [generator, state] : random) generator.set_state(state);
  });
}

class Capturer final : public torchloop::detail::Capturer {
 public:
  explicit Capturer(c10::Device on)
      : stream_(hardware::Guard::stream(on, hardware::pooled_streams + ++machine().clock)) {}

  c10::Stream stream() const override { return stream_; }
  std::shared_ptr<torchloop::detail::Capturer> another() const override {
    return std::make_shared<Capturer>(stream_.device());
  }

  void warm_up(const std::function<void()>& work) override {
    const c10::StreamGuard on_own(stream_);
    work();
  }

  std::unique_ptr<torchloop::detail::DeviceGraph> capture(
      const std::function<void()>& work, torchloop::detail::DeviceGraph* sibling) override {
    auto graph = std::make_unique<Graph>();
    graph->recording = {stream_.id(), sibling != nullptr
                                          ? static_cast<Graph*>(sibling)->recording.pool
                                          : std::make_shared<hardware::GraphPool>()};
    const c10::StreamGuard on_own(stream_);
    const auto only_for_its_shapes = taken_back();
    machine().capturing = &graph->recording;
    const auto ended = c10::make_scope_exit([] { machine().capturing = nullptr; });
    work();
    ++counters().captures;
    return graph;
  }

 private:
  c10::Stream stream_;
};

}  // namespace

bool is_capturing() { return hardware::machine().capturing != nullptr; }

std::shared_ptr<torchloop::detail::Capturer> find_capturer(c10::Device on) {
  return on.type() == hardware::type ? std::make_shared<Capturer>(on) : nullptr;
}

}  // namespace simulated
