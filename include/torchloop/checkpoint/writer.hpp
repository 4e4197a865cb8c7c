#pragma once

#include <atomic>
#include <chrono>
#include <cstdio>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <torchloop/checkpoint/parts.hpp>
#include <torchloop/distributed/collectives.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// What one process writes for one checkpoint.
struct CheckpointWrite {
  void write_shard() const {
    if (parts) parts->write(rank, shard);
  }

  /// On rank 0. The rename that commits the checkpoint comes only once `await_parts` has returned.
  void write_whole(const std::function<void()>& await_parts) const {
    if (before) before();
    const auto staged = write_checkpoint(path, whole);
    await_parts();
    if (parts) parts->require_all(ranks);
    const auto target = PartsFolder::real_path(path);
    // Listing a folder of many files takes longer than a small save.
    const bool may_leave_parts = parts || PartsFolder::are_named_by(target);
    staged.commit();
    if (may_leave_parts) {
      PartsFolder::remove_unused(
          target.parent_path(), [&](const std::string& name) { return name == target.filename(); });
    }
    if (after) after();
  }

  std::filesystem::path path;
  std::int64_t rank, ranks;
  /// This process's shard, and on rank 0 all else.
  State shard{}, whole{};
  std::optional<PartsFolder> parts{};
  std::function<void()> before{}, after{};
};

/// The failure of a background save that no call was left to throw. The next `Runtime` throws it,
/// and if there is none, the process ends with it.
class LostSave {
 public:
  static void keep(const std::string& cause) { swap(cause); }
  static void throw_if_any() {
    const auto cause = swap({});
    require(cause.empty(), introduction, cause);
  }

 private:
  static constexpr const char* introduction =
      "save: a checkpoint was not written in the background, and its runtime ended without "
      "wait_for_saves: ";

  static void end_with(const std::string& cause) {
    if (cause.empty()) return;
    static_cast<void>(std::fprintf(stderr, "%s%s\n", introduction, cause.c_str()));
    static_cast<void>(std::fflush(nullptr));
    std::_Exit(EXIT_FAILURE);
  }

  static std::string swap(std::string cause) {
    // Never freed: a runtime with static storage may end after any other object.
    static auto* const mutex = new std::mutex;
    static auto* const kept = new std::string;
    const std::scoped_lock lock(*mutex);
    if (!cause.empty()) static_cast<void>(std::atexit([] { end_with(*kept); }));
    return std::exchange(*kept, std::move(cause));
  }
};

/// Writes a runtime's checkpoints, one after the other, now or in the background.
///
/// Its threads never talk to other processes, as the training thread has the communicator. So rank
/// 0's looks in the folder for their parts, until `wait` brings it their word.
class CheckpointWriter {
 public:
  explicit CheckpointWriter(const Collectives& collectives) : collectives_(collectives) {}
  ~CheckpointWriter() { wait_alone(); }
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;

  /// All processes call this.
  void write(const CheckpointWrite& job) {
    wait();
    if (job.parts) collectives_.on_all([&] { job.write_shard(); });
    collectives_.on_rank_zero([&] { job.write_whole([] {}); });
  }

  /// Copies the tensors to the host, and returns. All processes call this.
  void start(CheckpointWrite job) {
    if (collectives_.any(std::ranges::count(paths_, job.path) > 0)) wait();
    collectives_.on_all([&] {
      job.shard = staged(job.shard);
      job.whole = staged(job.whole);
    });
    paths_.push_back(job.path);
    word_ = Word::none;
    last_ = std::async(
        std::launch::async, [this, write = std::move(job), earlier = std::move(last_)]() mutable {
          const auto own = std::move(write);  // so that its memory is free again when this returns
          if (earlier.valid()) earlier.get();
          own.write_shard();
          if (own.rank == 0) own.write_whole([&] { await(own.parts); });
        });
  }

  /// Until all that was started is committed. A write that failed on any process throws on all.
  void wait() {
    if (std::exchange(paths_, {}).empty()) return;
    try {
      collectives_.on_all([&] {
        if (collectives_.rank() > 0) last_.get();
      });
    } catch (...) {
      word_ = Word::failed;
      if (last_.valid()) std::exchange(last_, {}).wait();
      throw;
    }
    word_ = Word::written;
    collectives_.on_rank_zero([&] { last_.get(); });
  }

  /// For when the other processes may be gone. A failure becomes a `LostSave`, unless an exception
  /// is on its way already.
  void wait_alone() noexcept {
    paths_.clear();
    word_ = Word::unknown;
    try {
      if (last_.valid()) last_.get();
    } catch (const std::exception& error) {
      if (std::uncaught_exceptions() == 0) return LostSave::keep(error.what());
      TORCH_WARN("save: a checkpoint was not written: ", error.what());
    }
  }

  void free_memory() { staging_.clear(); }

 private:
  /// What the other processes have said of their parts.
  enum class Word : std::uint8_t { none, written, failed, unknown };

  /// Into the memory of an earlier save, since new memory takes several times as long to fill.
  State staged(const State& state) {
    State copy;
    for (const auto& [name, tensor] : state.tensors()) {
      if (tensor.layout() != torch::kStrided || tensor.nbytes() < 65536) {
        copy.set(name, host_copy(tensor));
        continue;
      }
      auto& kept = staging_[name];
      if (!kept.defined() || kept.use_count() > 1 || kept.sizes() != tensor.sizes() ||
          kept.dtype() != tensor.dtype()) {
        const c10::InferenceMode writable_anywhere(false);
        kept = at::empty(tensor.sizes(), tensor.scalar_type());
      }
      copy.set(name, kept.copy_(tensor.detach()));
    }
    return copy;
  }

  void await(const std::optional<PartsFolder>& parts) const {
    constexpr auto pause = std::chrono::milliseconds(10);
    auto patience = std::chrono::seconds(10) / pause;
    for (std::int64_t rank = 1; parts && rank < collectives_.size(); ++rank) {
      while (word_ != Word::written && !parts->has(rank)) {
        require(word_ != Word::failed && (word_ != Word::unknown || --patience > 0), "rank ", rank,
                " has not written its part");
        std::this_thread::sleep_for(pause);
      }
    }
  }

  const Collectives& collectives_;
  /// Of the saves that `wait` has not seen yet.
  std::vector<std::filesystem::path> paths_;
  std::map<std::string, torch::Tensor> staging_;
  std::atomic<Word> word_ = Word::none;
  std::future<void> last_;
};

}}}  // namespace torchloop::v1::detail
