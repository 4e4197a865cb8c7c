#include <torchloop/distributed.hpp>

#include "examples/common/job.hpp"

#ifdef TORCHLOOP_WITH_MPI
#include "examples/in_situ/heat.hpp"

int main(int argc, char** argv) {
  // The simulation owns MPI, and lends its communicator to the training.
  int thread_level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &thread_level);
  example::Job job(
      "Trains a surrogate of a heat solver while that runs. --batch-size is of each process.",
      {.epochs = 8, .batch_size = 4, .lr = 1e-2});
  job.group = [&] {
    return tl::join(MPI_COMM_WORLD, {.timeout = std::chrono::duration<double>(job.timeout)});
  };

  const int status = job.run(argc, argv, [&](const tl::Runtime& rt) {
    namespace nn = torch::nn;
    // The checkpoints hold the solver and the shuffle buffer, since the solver has save and load.
    const auto solver = std::make_shared<example::HeatSolver>(MPI_COMM_WORLD);
    const tl::StreamLoader live(solver, {.batch_size = job.batch_size,
                                         .epoch_batches = 50,
                                         .shuffle_buffer = 64,
                                         .seed = job.seed});

    const auto net =
        rt.model("net", nn::Sequential{nn::Conv2d(1, 8, 5), nn::Tanh(), nn::Conv2d(8, 1, 5)});
    const auto opt = rt.optimizer<tl::Adam>("opt", net, {.lr = job.lr});
    auto trainer = job.trainer(rt, tl::supervised(net, opt, tl::mse, tl::r2));
    trainer.add(tl::Progress());
    if (!job.finish(trainer.fit(live, job.limits()), net,
                    {torch::zeros({1, 1, example::HeatSolver::side, example::HeatSolver::side})},
                    {.varying = {{.dimension = 2}, {.dimension = 3}}}))
      return;
    job.results["solver_steps"] = solver->steps_taken();
    job.print() << "the solver took " << solver->steps_taken() << " steps\n";
  });

  // After a failure, the others may be waiting for this process.
  int processes = 1;
  MPI_Comm_size(MPI_COMM_WORLD, &processes);
  if (status != 0 && processes > 1) MPI_Abort(MPI_COMM_WORLD, status);
  MPI_Finalize();
  return status;
}
#else
int main(int argc, char** argv) {
  return example::Job("Trains a surrogate of a heat solver while that runs.", {})
      .run(argc, argv, [](const tl::Runtime&) {
        throw std::runtime_error("this example needs MPI, and the build found none");
      });
}
#endif
