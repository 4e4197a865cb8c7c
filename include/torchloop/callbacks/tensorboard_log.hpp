#pragma once

#include <algorithm>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <torchloop/core/clock.hpp>
#include <torchloop/train/callback.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {
class EventFile;
}  // namespace detail

/// Writes the history as TensorBoard scalars, from rank 0, with the update count as the step. Under
/// `log_every_updates` it adds "update/samples_per_second", which is in no history.
class TensorBoardLog : public Callback {
 public:
  /// Each `fit` adds an event file to `directory`, which hides what a lost run wrote past that
  /// point.
  explicit TensorBoardLog(std::filesystem::path directory) : directory_(std::move(directory)) {}

  void on_fit_begin(Run& run) override;
  void on_validation_end(Run& run) override {
    // At an epoch's end, hooks may still change its means.
    if (run.options().validate_every_updates > 0) write(run);
  }
  void after_epoch(Run& run) override { write(run); }
  void on_record(Run& run) override;
  void on_fit_end(Run& run) override {
    write(run);
    if (file_) last_fit_ended_at_ = run.updates();
    ending_ = true;
  }
  void on_fit_abort(Run&) noexcept override { file_.reset(); }

 private:
  void write(const Run& run);

  std::filesystem::path directory_;
  std::shared_ptr<detail::EventFile> file_;
  std::size_t written_ = 0;
  /// The last log's moment.
  detail::Clock::time_point logged_at_;
  std::int64_t logged_updates_ = 0, logged_samples_ = 0;
  /// A later callback's `on_fit_end` may still record, so the file stays open.
  bool ending_ = false;
  std::optional<std::int64_t> last_fit_ended_at_;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/io/event_file.hpp>

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE void TensorBoardLog::on_fit_begin(Run& run) {
  file_.reset();
  ending_ = false;
  if (run.runtime().rank() != 0 || run.replayed()) return;
  logged_at_ = detail::Clock::now();
  logged_updates_ = run.updates();
  logged_samples_ = run.samples();
  file_ = std::make_shared<detail::EventFile>(directory_);
  // An earlier fit that was run again has hidden all points past its own, so those are written
  // again too.
  const auto from = std::min(run.updates(), last_fit_ended_at_.value_or(run.updates()));
  file_->start_at(from);
  const auto& records = run.history().records();
  written_ = records.size();
  while (written_ > 0 && records[written_ - 1].updates >= from) --written_;
  write(run);
}

TORCHLOOP_INLINE void TensorBoardLog::on_record(Run& run) {
  if (!file_) return;
  if (run.every(run.options().log_every_updates) &&
      std::exchange(logged_updates_, run.updates()) != run.updates()) {
    const auto samples = run.samples() - std::exchange(logged_samples_, run.samples());
    file_->scalar("update/samples_per_second", run.updates(),
                  static_cast<double>(samples) / detail::seconds_since(logged_at_));
    logged_at_ = detail::Clock::now();
  }
  const auto may_change = [](const Record& record) { return record.name.starts_with("train/"); };
  const auto unwritten = std::span(run.history().records()).subspan(written_);
  if (ending_ || std::ranges::none_of(unwritten, may_change)) write(run);
}

TORCHLOOP_INLINE void TensorBoardLog::write(const Run& run) {
  const auto& records = run.history().records();
  for (; file_ && written_ < records.size(); ++written_) {
    file_->scalar(records[written_].name, records[written_].updates, records[written_].value);
  }
}

}}  // namespace torchloop::v1

#endif
