#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <torchloop/checkpoint/between_fits.hpp>
#include <torchloop/checkpoint/fit_journal.hpp>
#include <torchloop/checkpoint/set_aside.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Whether a fit ended for a reason that has nothing to do with its training: the job is to end.
inline bool ends_the_job(const std::string& reason) {
  return reason == "StopOnSignal" || reason == "TimeLimit";
}

/// A fit that a callback interrupted. Until it is called again, other fits do not start.
struct Interruption {
  std::string reason;
  /// What tells that call from others: its trainer, options, optimizers and frozen weights.
  std::string call;
  DataIdentity data;
  /// Set where the interruption came only once the fit had ended: its own `stopped_by`.
  std::optional<std::string> ended_with;
};

/// What a runtime carries from one `fit` to the next, whichever trainers they belong to.
struct Phases {
  /// The program has more to do in that folder.
  void leave_between_fits(const std::filesystem::path& folder) {
    if (const auto own = between_fits.extract(folder)) own.mapped()->give_way();
  }

  /// By the folder or file that their fits resume from.
  std::map<std::filesystem::path, FitJournal> journals;
  /// The journal whose last fit was stopped by a callback, until the next fit that resumes begins.
  const FitJournal* stopped_last = nullptr;
  /// On rank 0, for each folder whose last fit has ended.
  std::map<std::filesystem::path, std::shared_ptr<BetweenFits>> between_fits;
  std::vector<Interruption> interruptions;
  WeightsSetAside set_aside;
  /// During `on_save`: what a checkpoint is to say about the fits.
  std::optional<State> fits_to_save;
};

}}}  // namespace torchloop::v1::detail
