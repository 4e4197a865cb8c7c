#pragma once

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <string>
#include <torchloop/train/choices.hpp>
#include <torchloop/train/recording.hpp>
#include <torchloop/train/trainer_state.hpp>

// Callbacks only ask to stop or to save. Between updates, all processes act on that together.

namespace torchloop { inline namespace v1 { namespace detail {

/// Makes what any process asked for hold on all. Returns whether any has values to record.
inline bool agree_on_requests(TrainerState& trainer) {
  bool to_record = has_given_values(trainer);
  auto& [stop, interrupt, save, abandon_save] = trainer.fit.requests;
  if (const auto& group = trainer.collectives(); group.several()) {
    const auto asked =
        group.all_reduce({save ? 1. : 0., stop.empty() ? 0. : 1., interrupt.empty() ? 0. : 1.,
                          to_record ? 1. : 0., trainer.runtime_state().refusal.empty() ? 0. : 1.});
    if (asked[4] > 0) trainer.runtime_state().read_checks();
    const auto first_reason = [&](const std::string& own) {
      const auto reasons = group.all_gather(own);
      return *std::ranges::find_if_not(reasons, &std::string::empty);
    };
    save = asked[0] > 0;
    to_record = asked[3] > 0;
    if (asked[1] > 0) stop = first_reason(stop);
    if (asked[2] > 0) interrupt = first_reason(interrupt);
  }
  trainer.fit.interrupted = !interrupt.empty();
  trainer.stopped_by() = trainer.fit.interrupted ? interrupt : stop;
  return to_record;
}

/// The fits that have ended, and this one as far as it has come.
inline State saved_journal(TrainerState& trainer) {
  const auto* journal = trainer.fit.past.journal;
  if (journal == nullptr) return {};
  auto fits = saved_fits(journal->ended, trainer.entry(), trainer.records());
  if (!journal->choices.empty()) fits.set("choices", as_text(journal->choices, trainer));
  return fits;
}

inline void run_save_hooks(TrainerState& trainer) {
  auto& requests = trainer.fit.requests;
  const auto stop = requests.stop;  // as agreed
  trainer.runtime_state().writer.wait();
  trainer.remember_training_data();
  requests.abandon_save = false;
  trainer.notify(&Callback::before_save);
  trainer.fit.is_saved = !trainer.collectives().any(requests.abandon_save);
  if (trainer.fit.is_saved) {
    auto& fits = trainer.phases().fits_to_save;
    const auto saved = c10::make_scope_exit([&] { fits.reset(); });
    fits = saved_journal(trainer);
    note_values_of_sets(trainer.counters.means, trainer.collectives());
    trainer.note_pending_stop(stop);
    trainer.notify(&Callback::on_save);
  }
  requests.save = false;
}

inline void act_on_requests(TrainerState& trainer) {
  if (agree_on_requests(trainer)) {
    record_given_values(trainer);
    agree_on_requests(trainer);
  }
  if (!trainer.fit.requests.save || trainer.fit.past.replayed || trainer.fit.defers_saves) return;
  run_save_hooks(trainer);
  agree_on_requests(trainer);
}

}}}  // namespace torchloop::v1::detail
