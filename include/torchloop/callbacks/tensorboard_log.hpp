#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <torchloop/train/callback.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {
class EventFile;
}  // namespace detail

/// Writes the history as TensorBoard scalars, from rank 0, with the update count as the step.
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
  void on_fit_end(Run& run) override {
    write(run);
    if (file_) last_fit_ended_at_ = run.updates();
    file_.reset();
  }
  void on_fit_abort(Run&) noexcept override { file_.reset(); }

 private:
  void write(const Run& run);

  std::filesystem::path directory_;
  std::shared_ptr<detail::EventFile> file_;
  std::size_t written_ = 0;
  std::optional<std::int64_t> last_fit_ended_at_;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/io/event_file.hpp>

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE void TensorBoardLog::on_fit_begin(Run& run) {
  if (run.runtime().rank() != 0 || run.replayed()) return;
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

TORCHLOOP_INLINE void TensorBoardLog::write(const Run& run) {
  const auto& records = run.history().records();
  for (; file_ && written_ < records.size(); ++written_) {
    file_->scalar(records[written_].name, records[written_].updates, records[written_].value);
  }
}

}}  // namespace torchloop::v1

#endif
