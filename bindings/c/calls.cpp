// The functions of torchloop.h.

#include <torchloop/distributed.hpp>

#include "c/training.hpp"

namespace bindings { namespace {

using Trainers = Handles<Training, tl_trainer>;
using Predictors = Handles<Network, tl_predictor>;

/// Lives for a call that waits for other ranks. If two threads made such calls, the ranks could
/// give them their turns in different orders, and would wait for each other.
class SoleMeeting {
 public:
  explicit SoleMeeting(bool has_other_ranks) : meets_(has_other_ranks) {
    require(!meets_ || !is_under_way_.exchange(true),
            "another thread is in a call of a trainer with several ranks. Make the calls that all "
            "ranks make from one thread at a time, and in the same order on each rank");
  }
  SoleMeeting(const SoleMeeting&) = delete;
  SoleMeeting& operator=(const SoleMeeting&) = delete;
  ~SoleMeeting() {
    if (meets_) is_under_way_ = false;
  }

 private:
  bool meets_;
  static inline std::atomic<bool> is_under_way_;
};

tl::Group group_of(const void* comm, [[maybe_unused]] bool is_of_fortran,
                   [[maybe_unused]] double seconds) {
  if (comm == nullptr) return tl::alone();
#ifdef TORCHLOOP_WITH_MPI
  int started = 0, ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  require(started != 0 && ended == 0,
          "MPI is not running. Call MPI_Init first, and build torchloop with the MPI that the "
          "program uses");
  const MPI_Comm handle =
      is_of_fortran ? MPI_Comm_f2c(*static_cast<const MPI_Fint*>(comm))
                    : *static_cast<const MPI_Comm*>(comm);  // NOLINT(misc-misplaced-const)
  require(handle != MPI_Comm{}, "comm is no communicator");
  return tl::join(handle, {.timeout = std::chrono::duration<double>(seconds)});
#else
  throw tl::Failure("this build of torchloop found no MPI, so it takes no communicator");
#endif
}

int create_trainer(tl_trainer* made, const char* model, const char* source, const void* comm,
                   bool is_of_fortran) {
  return guarded([&] {
    require(made != nullptr, "the place for the trainer is null");
    *made = nullptr;
    const Settings settings(source);
    const auto group = group_of(comm, is_of_fortran, settings.timeout);
    const SoleMeeting meeting(group.size() > 1);
    *made = Trainers::add(std::make_unique<Training>(model, settings, group));
  });
}

template <class Work>
int in_turn(tl_trainer trainer, const Work& work) {
  return Trainers::use(trainer, [&](Training& own) {
    const auto turn = own.take_turn();
    work(own);
  });
}

/// For a call that all ranks make.
template <class Work>
int together(tl_trainer trainer, const Work& work) {
  return Trainers::use(trainer, [&](Training& own) {
    const SoleMeeting meeting(own.has_other_ranks());
    const auto turn = own.take_turn();
    work(own);
  });
}

template <class T>
void give(T* place, T value) {
  if (place != nullptr) *place = value;
}

}}  // namespace bindings

using bindings::give;
using bindings::in_turn;
using bindings::Network;
using bindings::Predictors;
using bindings::together;
using bindings::Trainers;
using bindings::Training;

const char* tl_last_error() { return bindings::last_error.c_str(); }

int tl_trainer_create(tl_trainer* made, const char* model, const char* settings, const void* comm) {
  return bindings::create_trainer(made, model, settings, comm, /*is_of_fortran=*/false);
}

int tl_trainer_create_fortran(tl_trainer* made, const char* model, const char* settings,
                              const int* comm) {
  return bindings::create_trainer(made, model, settings, comm, /*is_of_fortran=*/true);
}

int tl_trainer_destroy(tl_trainer trainer) { return Trainers::destroy(trainer); }

int tl_trainer_step(tl_trainer trainer, const tl_array* x, int inputs, const tl_array* y,
                    int targets, double* loss) {
  return together(trainer, [&](Training& own) { give(loss, own.step({x, inputs, y, targets})); });
}

int tl_trainer_evaluate(tl_trainer trainer, const tl_array* x, int inputs, const tl_array* y,
                        int targets, double* loss) {
  return together(trainer,
                  [&](Training& own) { give(loss, own.evaluate({x, inputs, y, targets})); });
}

int tl_trainer_push(tl_trainer trainer, const tl_array* x, int inputs, const tl_array* y,
                    int targets) {
  return in_turn(trainer, [&](Training& own) { own.push({x, inputs, y, targets}); });
}

int tl_trainer_train(tl_trainer trainer, double* loss) {
  return together(trainer, [&](Training& own) { give(loss, own.train()); });
}

int tl_trainer_predict(tl_trainer trainer, const tl_array* x, int inputs, const tl_array* y,
                       int outputs) {
  return in_turn(trainer, [&](Training& own) { own.network.predict(x, inputs, y, outputs); });
}

int tl_trainer_jacobian(tl_trainer trainer, const tl_array* x, int inputs, const tl_array* slopes) {
  return in_turn(trainer, [&](Training& own) { own.network.jacobian(x, inputs, slopes); });
}

int tl_trainer_counts(tl_trainer trainer, tl_counts* counts) {
  return in_turn(trainer, [&](const Training& own) { give(counts, own.counts()); });
}

int tl_trainer_keep(tl_trainer trainer, const char* name, const tl_array* array) {
  return in_turn(trainer, [&](Training& own) { own.keep(name, array); });
}

int tl_trainer_resume(tl_trainer trainer, int* found) {
  return together(trainer, [&](Training& own) { give(found, own.resume() ? 1 : 0); });
}

int tl_trainer_save(tl_trainer trainer) { return together(trainer, std::mem_fn(&Training::save)); }

int tl_trainer_write_model(tl_trainer trainer, const char* path) {
  return together(trainer, [&](const Training& own) { own.write_model(path); });
}

int tl_predictor_create(tl_predictor* made, const char* model, const char* settings) {
  return bindings::guarded([&] {
    bindings::require(made != nullptr, "the place for the predictor is null");
    *made = nullptr;
    const bindings::Settings read(settings);
    const torchloop::Runtime rt(
        {.device = read.device, .precision = read.precision, .group = torchloop::alone()});
    *made = Predictors::add(std::make_unique<Network>(rt, model, read));
  });
}

int tl_predictor_destroy(tl_predictor predictor) { return Predictors::destroy(predictor); }

int tl_predictor_run(tl_predictor predictor, const tl_array* x, int inputs, const tl_array* y,
                     int outputs) {
  return Predictors::use(predictor, [&](Network& own) { own.predict(x, inputs, y, outputs); });
}

int tl_predictor_jacobian(tl_predictor predictor, const tl_array* x, int inputs,
                          const tl_array* slopes) {
  return Predictors::use(predictor, [&](Network& own) { own.jacobian(x, inputs, slopes); });
}
