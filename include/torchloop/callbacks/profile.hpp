#pragma once

#include <torchloop/callbacks/progress.hpp>
#include <torchloop/train/callback.hpp>

namespace torchloop { inline namespace v1 {

/// Splits the wall time of `fit`, and prints the split at its end, from rank 0. It waits for the
/// device between the phases, which slows an accelerator down.
class Profile : public Callback {
 public:
  /// The times of the last `fit`.
  const Timings& timings() const { return timings_; }

  void on_fit_begin(Run& run) override { run.start_timing(); }
  void on_fit_end(Run& run) override;

 private:
  Timings timings_;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <cmath>
#include <iostream>
#include <torchloop/callbacks/console_text.hpp>

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE void Profile::on_fit_end(Run& run) {
  timings_ = run.timings();
  if (run.runtime().rank() != 0 || run.replayed()) return;
  const auto [data, step, update, validation, callbacks] = timings_;
  const double total = data + step + update + validation + callbacks;
  std::cout << "profile of " << detail::as_duration(total) << ':';
  for (const auto& [name, seconds] : {std::pair{"waiting for data", data},
                                      {"step", step},
                                      {"update", update},
                                      {"validation", validation},
                                      {"callbacks", callbacks}}) {
    std::cout << "  " << name << ' ' << std::lround(100 * seconds / total) << '%';
  }
  std::cout << '\n' << std::flush;
}

}}  // namespace torchloop::v1

#endif
