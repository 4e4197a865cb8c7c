#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <torchloop/core/clock.hpp>
#include <torchloop/train/callback.hpp>

namespace torchloop { inline namespace v1 {

/// Options of `Progress`.
struct ProgressOptions {
  /// Prints the line of every so many epochs, and of the last.
  std::int64_t every_epochs = 1;
};

/// Prints a line an epoch on standard output, from rank 0. On a terminal it also draws a bar with
/// the rate, the metrics and the time left, which reads the metrics five times a second.
class Progress : public Callback {
 public:
  /// With the default options it prints every epoch.
  explicit Progress(const ProgressOptions& options = {}) : options_(options) {
    detail::require_positive("Progress", "every_epochs", options.every_epochs);
  }

  void on_fit_begin(Run& run) override;
  void on_batch_end(Run& run) override;
  void on_epoch_end(Run& run) override;
  void after_epoch(Run& run) override;
  void on_fit_end(Run& run) override;

  void on_fit_abort(Run&) noexcept override { erase(); }

 private:
  struct Mark {
    detail::Clock::time_point time{};
    std::int64_t samples = 0;
    double share = 0;
  };
  static std::optional<double> share_done(const Run& run);
  static std::string heading(const Run& run);
  std::string rate(const Run& run) const;
  void draw(const Run& run);
  std::string new_metrics(const Run& run);
  void print(const Run& run);
  void erase();

  ProgressOptions options_;
  Mark fit_, line_;
  detail::Clock::time_point drawn_at_;
  std::size_t printed_ = 0;
  bool on_terminal_ = false;
  bool drawn_ = false;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <iostream>
#include <map>
#include <torchloop/callbacks/console_text.hpp>
#include <torchloop/core/platform.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE void Progress::on_fit_begin(Run& run) {
  fit_ = line_ = {detail::Clock::now(), run.samples(), share_done(run).value_or(0)};
  drawn_at_ = fit_.time;
  printed_ = run.history().records().size();
  // mpirun gives its processes a terminal even when its own output goes to a file.
  on_terminal_ = run.runtime().rank() == 0 && detail::terminal_columns() &&
                 std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr;
}

TORCHLOOP_INLINE void Progress::on_batch_end(Run& run) {
  if (on_terminal_ && detail::seconds_since(drawn_at_) >= 0.2) draw(run);
}

TORCHLOOP_INLINE void Progress::on_epoch_end(Run& run) {
  if (run.epochs() % options_.every_epochs == 0) print(run);
}

TORCHLOOP_INLINE void Progress::after_epoch(Run& run) {
  if (run.runtime().rank() != 0 || run.epochs() % options_.every_epochs != 0) return;
  // What callbacks reported after this epoch's line was printed.
  if (const auto late = new_metrics(run); !late.empty()) {
    std::cout << heading(run) << late << '\n' << std::flush;
  }
}

TORCHLOOP_INLINE void Progress::on_fit_end(Run& run) {
  if (run.history().records().size() > printed_) print(run);
  erase();
  const auto reason = run.history().stopped_by();
  if (run.runtime().rank() == 0 && !reason.empty()) {
    std::cout << "stopped by " << reason << '\n' << std::flush;
  }
}

TORCHLOOP_INLINE std::optional<double> Progress::share_done(const Run& run) {
  const auto ratio = [](std::int64_t part, std::int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(std::max<std::int64_t>(whole, 1));
  };
  std::optional<double> share;
  if (const auto updates = run.options().updates) share = ratio(run.updates(), *updates);
  if (const auto epochs = run.options().epochs, size = run.epoch_size(); epochs && size) {
    share = std::max(share.value_or(0),
                     ratio(run.epochs() * *size + run.epoch_batches(), *epochs * *size));
  }
  return share;
}

TORCHLOOP_INLINE std::string Progress::heading(const Run& run) {
  const auto epochs = run.options().epochs;
  return detail::text_of("epoch ", run.epochs() + (run.epoch_batches() > 0 ? 1 : 0),
                         epochs ? detail::text_of('/', *epochs) : "");
}

TORCHLOOP_INLINE std::string Progress::rate(const Run& run) const {
  const auto samples = static_cast<double>(run.samples() - line_.samples);
  return detail::text_of("  ", std::llround(samples / detail::seconds_since(line_.time)),
                         " samples/s");
}

TORCHLOOP_INLINE void Progress::draw(const Run& run) {
  constexpr std::size_t width = 20;
  auto text = heading(run);
  const auto share = share_done(run);
  if (share && *share > fit_.share) {
    const auto full = static_cast<std::size_t>(std::min(*share, 1.) * width);
    const auto left =
        detail::seconds_since(fit_.time) * std::max(1 - *share, 0.) / (*share - fit_.share);
    text += detail::text_of(" [", std::string(full, '='), std::string(width - full, ' '), "] ",
                            detail::as_duration(left), " left");
  } else {
    text += detail::text_of("  batch ", run.epoch_batches());
  }
  text += rate(run);
  for (const auto& name : run.means().names()) {
    try {
      text += detail::metric_text(name, run.means()[name]);
    } catch (const Failure&) {
      continue;  // a part of an epoch may lack a class; the whole is judged at its end
    }
  }
  // A line that wraps could not be drawn over.
  std::cout << '\r' << text.substr(0, detail::terminal_columns().value_or(80) - 1) << "\x1b[K"
            << std::flush;
  drawn_ = true;
  drawn_at_ = detail::Clock::now();
}

TORCHLOOP_INLINE std::string Progress::new_metrics(const Run& run) {
  const auto& records = run.history().records();
  std::map<std::string, double> newest;
  std::vector<std::string> names;
  for (; printed_ < records.size(); ++printed_) {
    const auto& record = records[printed_];
    if (record.name.starts_with("update/")) continue;  // curves are for the logs
    if (newest.insert_or_assign(record.name, record.value).second) names.push_back(record.name);
  }
  std::string text;
  for (const auto& name : names) text += detail::metric_text(name, newest[name]);
  return text;
}

TORCHLOOP_INLINE void Progress::print(const Run& run) {
  if (run.runtime().rank() != 0) return;
  erase();
  std::cout << heading(run);
  if (run.epoch_batches() > 0) std::cout << "  update " << run.updates();
  std::cout << new_metrics(run);
  std::cout << "  " << detail::as_duration(detail::seconds_since(line_.time)) << rate(run) << '\n'
            << std::flush;
  line_ = {detail::Clock::now(), run.samples()};
}

TORCHLOOP_INLINE void Progress::erase() {
  if (std::exchange(drawn_, false)) std::cout << "\r\x1b[K" << std::flush;
}

}}  // namespace torchloop::v1

#endif
