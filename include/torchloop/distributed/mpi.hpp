#pragma once

#include <mpi.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <torchloop/core/number.hpp>
#include <torchloop/distributed/deadline.hpp>
#include <torchloop/distributed/group.hpp>
#include <torchloop/distributed/join_options.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

inline void check_mpi(int code) {
  if (code == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail("MPI: ", text.substr(0, static_cast<std::size_t>(length)));
}

inline bool mpi_is_running() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

inline bool mpi_serves_any_thread() {
  int level = MPI_THREAD_SINGLE;
  check_mpi(MPI_Query_thread(&level));
  return level >= MPI_THREAD_SERIALIZED;
}

inline constexpr std::string_view advice_on_thread_level =
    "Start MPI with MPI_Init_thread and MPI_THREAD_SERIALIZED";

inline void require_callable_thread() {
  int is_main = 0;
  check_mpi(MPI_Is_thread_main(&is_main));
  require(is_main != 0 || mpi_serves_any_thread(),
          "MPI: at its thread level, only the thread that started it may call it, and this is "
          "another. ",
          advice_on_thread_level);
}

/// LibTorch runs an accelerator's backward pass on a thread of its own, from which gradients leave.
inline void require_thread_level_for(torch::Device device) {
  require(device.is_cpu() || mpi_serves_any_thread(),
          "MPI: its thread level is too low to train on ", device.type(), ". ",
          advice_on_thread_level);
}

/// Waits for a request. False after the timeout or an error.
inline bool completes(MPI_Request& request, std::chrono::duration<double> timeout) {
  const auto start = std::chrono::steady_clock::now();
  int done = 0;
  while (MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS) {
    if (done != 0) return true;
    if (std::chrono::steady_clock::now() - start > timeout) break;
    std::this_thread::yield();
  }
  return false;
}

/// Starts MPI unless the program has, and then also ends it, when the process ends.
class MpiLifetime {
 public:
  static void start(const JoinOptions& options) {
    latest_ = options;
    static const MpiLifetime lifetime;
    require(mpi_is_running(), "join: MPI has already been finalized");
  }

  /// Set after a failure, when the others may never come to MPI_Finalize.
  static inline std::atomic<bool> in_doubt;

  MpiLifetime(const MpiLifetime&) = delete;
  MpiLifetime& operator=(const MpiLifetime&) = delete;

 private:
  MpiLifetime() {
    int started = 0, provided = 0;
    MPI_Initialized(&started);
    if (started != 0) return;
    const Deadline deadline("starting MPI", latest_);
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
    check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &farewell_));
  }

  /// Ending without MPI_Finalize makes the launcher end the others, and not leave them waiting.
  ~MpiLifetime() {
    if (farewell_ == MPI_COMM_NULL || !mpi_is_running()) return;
    static_cast<void>(std::fflush(nullptr));  // which the deadline would not do
    const Deadline deadline("waiting for the others to end", latest_);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ibarrier(farewell_, &request);
    if (completes(request, std::chrono::duration<double>(in_doubt ? 3 : INFINITY))) MPI_Finalize();
  }

  // NOLINTNEXTLINE(bugprone-throwing-static-initialization): it is made while compiling
  static inline constinit JoinOptions latest_;
  MPI_Comm farewell_ = MPI_COMM_NULL;
};

inline Place place_in(MPI_Comm communicator, const JoinOptions& options) {
  const Deadline deadline("finding the processes of this machine", options);
  int rank = 0, size = 0, local_rank = 0;
  check_mpi(MPI_Comm_rank(communicator, &rank));
  check_mpi(MPI_Comm_size(communicator, &size));
  MPI_Comm machine = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &machine));
  MPI_Comm_rank(machine, &local_rank);
  MPI_Comm_free(&machine);
  return {rank, size, local_rank, "mpirun"};
}

/// This process's place among all that MPI sees, which must be those that the launcher started.
inline Place place_in_world(const Place& launched, const JoinOptions& options) {
  MpiLifetime::start(options);
  const auto seen = place_in(MPI_COMM_WORLD, options);
  require(seen.rank == launched.rank && (seen.size == launched.size || launched.size == 0),
          "join: ", launched.launcher, " started this process as rank ", launched.rank,
          launched.size > 0 ? text_of(" of ", launched.size) : "", ", but MPI sees rank ",
          seen.rank, " of ", seen.size,
          ". Use the mpirun of the MPI that this program was built with, or srun --mpi=pmix");
  return seen;
}

/// The collectives of MPI. A tensor on an accelerator goes through the host.
class MpiCommunicator final : public Communicator {
 public:
  /// One call of MPI gets at most `most` elements, since it counts in ints.
  MpiCommunicator(MPI_Comm communicator, const JoinOptions& options,
                  std::int64_t most = std::int64_t{1} << 30)
      : timeout_(options.timeout), most_(most) {
    require_callable_thread();
    // A copy, so that no message can be mistaken for one of the host program's.
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Comm_idup(communicator, &communicator_, &request));
    wait_for(request);
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    check_mpi(MPI_Comm_rank(communicator_, &rank_));
    check_mpi(MPI_Comm_size(communicator_, &size_));
  }

  ~MpiCommunicator() override {
    const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
    if (unwinding || !pending_.empty()) MpiLifetime::in_doubt = true;
    if (!pending_.empty()) abandoned().push_back(std::move(pending_));
    else if (!unwinding && mpi_is_running()) MPI_Comm_free(&communicator_);
  }

  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;

  Wait all_reduce(const torch::Tensor& tensor) override {
    auto& operation = begin(tensor);
    // Open MPI passes a whole tensor up and down a tree. It takes under half as long to give each
    // process a share to add up, and to gather those sums.
    const auto share = std::min(tensor.numel(), most_) / size_;
    const bool shared = size_ > 1 && share >= least_share;
    if (shared) {
      send_shares(operation, operation.output, static_cast<int>(share));
      operation.finish = [this, &operation, share] {
        const auto own = operation.output.narrow(0, rank_ * share, share);
        add_shares(operation, own, own);
        start_all_gather(operation, MPI_IN_PLACE, static_cast<int>(share));
        wait_for(operation.requests.back());
      };
    }
    for (auto first = shared ? share * size_ : 0; first < tensor.numel(); first += most_) {
      const auto piece = operation.output.slice(0, first, first + most_);
      check_mpi(MPI_Iallreduce(MPI_IN_PLACE, piece.data_ptr(), count_of(piece), type_of(piece),
                               MPI_SUM, communicator_, &operation.requests.emplace_back()));
    }
    return wait_into(tensor);
  }

  Wait reduce(const torch::Tensor& tensor, std::int64_t root) override {
    auto& operation = begin(tensor);
    for (const auto& piece : operation.output.split(most_)) {
      check_mpi(MPI_Ireduce(root == rank_ ? MPI_IN_PLACE : piece.data_ptr(),
                            root == rank_ ? piece.data_ptr() : nullptr, count_of(piece),
                            type_of(piece), MPI_SUM, static_cast<int>(root), communicator_,
                            &operation.requests.emplace_back()));
    }
    return wait_into(tensor);
  }

  Wait broadcast(const torch::Tensor& tensor, std::int64_t root) override {
    auto& operation = begin(tensor);
    for (const auto& piece : operation.output.split(most_)) {
      check_mpi(MPI_Ibcast(piece.data_ptr(), count_of(piece), type_of(piece),
                           static_cast<int>(root), communicator_,
                           &operation.requests.emplace_back()));
    }
    return wait_into(tensor);
  }

  Wait all_gather(const torch::Tensor& all, const torch::Tensor& own) override {
    if (all.numel() > most_) {
      const auto rows = all.view({size_, -1});
      if (!own.is_alias_of(all)) rows[rank_].copy_(own.view(-1));
      return for_each_rank([&](int root) { return broadcast(rows[root], root); });
    }
    const int count = count_of(own);
    auto& operation = begin(all);
    if (!own.is_alias_of(all)) operation.input = on_host(own);
    start_all_gather(operation,
                     operation.input.defined() ? operation.input.data_ptr() : MPI_IN_PLACE, count);
    return wait_into(all);
  }

  Wait reduce_scatter(const torch::Tensor& own, const torch::Tensor& all) override {
    if (all.numel() > most_) {
      own.view(-1).copy_(all.view({size_, -1})[rank_]);
      return for_each_rank([&](int root) {
        return reduce(root == rank_ ? own : all.view({size_, -1})[root], root);
      });
    }
    const auto share = count_of(all) / size_;
    auto& operation = begin(own);
    operation.input = on_host(all);
    // MPI's own reduce-scatter passes the whole tensor up a tree too.
    send_shares(operation, operation.input, share);
    operation.finish = [this, &operation, share] {
      add_shares(operation, operation.input.narrow(0, std::int64_t{rank_} * share, share),
                 operation.output);
    };
    return wait_into(own);
  }

 private:
  static constexpr std::int64_t least_share = 1024;

  /// A collective that has been started, with the memory that MPI uses until it is complete.
  struct Operation {
    torch::Tensor input, output;
    /// This process's share of the others' tensors, a row for each of them.
    torch::Tensor shares;
    std::vector<int> counts, starts, rows;
    std::vector<MPI_Request> requests;
    /// What is left to do once the requests are complete.
    std::function<void()> finish;
  };

  /// Never freed: MPI may still write to them, and a collective cannot be cancelled.
  static std::vector<std::map<std::int64_t, Operation>>& abandoned() {
    static auto* const kept = new std::vector<std::map<std::int64_t, Operation>>;
    return *kept;
  }

  static MPI_Datatype type_of(const torch::Tensor& tensor) {
    if (tensor.scalar_type() == torch::kByte) return MPI_UINT8_T;
    if (tensor.scalar_type() == torch::kLong) return MPI_INT64_T;
    return tensor.scalar_type() == torch::kFloat ? MPI_FLOAT : MPI_DOUBLE;
  }

  static int count_of(const torch::Tensor& tensor) { return static_cast<int>(tensor.numel()); }

  /// Borrowed memory is copied too, since after a timeout MPI would outlive the lender.
  static torch::Tensor on_host(const torch::Tensor& tensor) {
    const bool borrowed = !tensor.storage().resizable();
    return tensor.to(torch::kCPU, /*non_blocking=*/false, /*copy=*/borrowed).view(-1);
  }

  Operation& begin(const torch::Tensor& output) {
    require(mpi_is_running(), "MPI: it was finalized while a Runtime still used it");
    require(!failed_, "group: it cannot be used after a process has failed");
    require_callable_thread();
    auto& operation = pending_[++started_];
    operation.output = on_host(output);
    return operation;
  }

  /// Waits for the operation that began last, and leaves its result in `output`.
  Wait wait_into(const torch::Tensor& output) {
    return [this, number = started_, output] {
      auto& operation = pending_.at(number);
      for (auto& request : operation.requests) wait_for(request);
      if (operation.finish) operation.finish();
      if (!output.is_alias_of(operation.output)) output.view(-1).copy_(operation.output);
      pending_.erase(number);
    };
  }

  /// Starts a collective with each process as its root.
  Wait for_each_rank(const std::function<Wait(int)>& start) const {
    std::vector<Wait> waits;
    waits.reserve(static_cast<std::size_t>(size_));
    for (int root = 0; root < size_; ++root) waits.push_back(start(root));
    return [waits] {
      for (const auto& wait : waits) wait();
    };
  }

  /// Sends each other process its share of `whole`.
  void send_shares(Operation& operation, const torch::Tensor& whole, int share) {
    operation.shares = at::empty({size_ - 1, share}, whole.options());
    for (int other = 0; other < size_; ++other) {
      operation.counts.push_back(other == rank_ ? 0 : share);
      operation.starts.push_back(other * share);
      operation.rows.push_back((other > rank_ ? other - 1 : other) * share);
    }
    check_mpi(MPI_Ialltoallv(whole.data_ptr(), operation.counts.data(), operation.starts.data(),
                             type_of(whole), operation.shares.data_ptr(), operation.counts.data(),
                             operation.rows.data(), type_of(whole), communicator_,
                             &operation.requests.emplace_back()));
  }

  static void add_shares(const Operation& operation, torch::Tensor own, torch::Tensor sum) {
    for (const auto& share : operation.shares.unbind()) own = at::add_out(sum, own, share);
  }

  void start_all_gather(Operation& operation, const void* own, int count) {
    const auto type = type_of(operation.output);
    check_mpi(MPI_Iallgather(own, count, type, operation.output.data_ptr(), count, type,
                             communicator_, &operation.requests.emplace_back()));
  }

  void wait_for(MPI_Request& request) {
    if (completes(request, timeout_)) return;
    MpiLifetime::in_doubt = failed_ = true;
    fail("group: the other processes did not answer within the timeout of ", timeout_.count(),
         " s; one has failed, hangs, or makes other calls");
  }

  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  std::chrono::duration<double> timeout_;
  std::int64_t most_;
  std::map<std::int64_t, Operation> pending_;
  std::int64_t started_ = 0;
  int exceptions_at_start_ = std::uncaught_exceptions();
  bool failed_ = false;
};

}}}  // namespace torchloop::v1::detail
