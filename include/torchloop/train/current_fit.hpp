#pragma once

#include <set>
#include <torchloop/checkpoint/fit_journal.hpp>
#include <torchloop/data/batch_stream.hpp>
#include <torchloop/metrics/means.hpp>
#include <torchloop/train/options.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Data to validate on, with what goes before its metrics' names.
struct ValidationSet {
  std::string prefix;
  std::shared_ptr<BatchStream> data;
};

/// What callbacks have asked for on this process. The loop acts on it between updates.
struct Requests {
  /// The reasons, or empty.
  std::string stop{};
  std::string interrupt{};
  bool save = false;
  bool abandon_save = false;
};

/// Where a fit stands among its updates.
struct UpdateMarks {
  /// The batches whose gradients wait for the next update.
  std::int64_t accumulated = 0;
  /// The count when the hooks last heard of an update, and the one before. A step may take several.
  std::int64_t latest = 0, earlier = 0;
};

/// What a fit has from earlier runs of the program. Only `resume` sets it, before training begins,
/// and without a `journal` the rest is empty too.
struct EarlierRuns {
  /// Null unless a callback has called `Run::resume`.
  FitJournal* journal = nullptr;
  /// Whether a checkpoint took effect at its start.
  bool restored = false;
  /// The settings which that checkpoint's run had changed.
  State restored_changes{};
  /// What its program had chosen, or nothing where that cannot be compared.
  std::string restored_choices{};
  /// Whether that checkpoint was written by this very fit, and so on this data.
  bool continued = false;
  /// Set where this fit had ended in an earlier run: its `stopped_by`. It then trains and saves
  /// nothing.
  std::optional<std::string> replayed{};
};

/// What hooks report outside a step. The processes enter it in the history when they next meet.
struct LateValues {
  /// The means of an epoch that is already in the history, while the hooks at its end may add to
  /// them.
  std::optional<Means> recorded_means{};
  bool recorded_means_changed = false;
  /// From `Run::record` on this process, until the processes next meet.
  Means unrecorded{};
  /// Set after the final save: what is recorded from then on goes when training goes on.
  bool provisional = false;
};

/// What belongs to one call of `fit`, or to the time from `begin` to `end`.
struct CurrentFit {
  FitOptions options{};
  BatchStream* train = nullptr;
  /// The fit's own, and then the trainer's.
  std::vector<ValidationSet> valid{};
  std::optional<std::int64_t> epoch_size{};
  FitEntry::Call call{};
  /// What `train` held when the fit began.
  DataIdentity data{};
  /// From the start of training until the fit has ended, which an aborted or interrupted one has
  /// not.
  bool is_unfinished = false;
  /// Whether this call goes on with such a fit.
  bool goes_on = false;
  /// Whether its schedules are known not to have run out before it began.
  bool has_a_rate = false;
  /// Whether the last save that was asked for was made.
  bool is_saved = false;
  /// While the caller's own code is still to follow an update, which a save must wait for.
  bool defers_saves = false;
  /// Whether the processes have agreed on an interruption.
  bool interrupted = false;
  bool setting_up = false;
  /// The prefixes of the metrics whose data is not known to be that of the fit before.
  std::set<std::string, std::less<>> changed_data{};
  Requests requests{};
  UpdateMarks updates{};
  EarlierRuns past{};
  LateValues late{};
};

}}}  // namespace torchloop::v1::detail
