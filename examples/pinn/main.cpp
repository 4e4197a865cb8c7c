#include "examples/common/job.hpp"
#include "examples/pinn/burgers.hpp"

int main(int argc, char** argv) {
  std::int64_t lbfgs_updates = 100;
  bool accurate = false;
  example::Job job(
      "Solves Burgers' equation with a physics-informed net, by Adam and then L-BFGS.",
      {.epochs = 200, .batch_size = 256, .lr = 5e-3},
      {{"--lbfgs-updates", &lbfgs_updates, "Updates of 20 iterations each, after Adam's epochs"},
       {"--accurate", &accurate,
        "A deeper net, twice the points and five times the L-BFGS updates"}});

  return job.run(argc, argv, [&](const tl::Runtime& rt) {
    if (rt.precision() != tl::Precision::fp32)
      throw std::runtime_error("it computes in double, and takes no --precision");
    const auto points = tl::tensors(example::collocation_points(accurate ? 4096 : 2048));
    const auto grid = torch::cartesian_prod({torch::linspace(-1, 1, 256, torch::kDouble),
                                             torch::linspace(0, 0.99, 100, torch::kDouble)});

    const auto net = rt.model("net", example::BurgersNet(accurate ? 6 : 4, 20));
    auto opt = rt.optimizer<tl::Adam>("adam", net, {.lr = job.lr});
    const auto relative_error =
        tl::whole_set("error", [](const torch::Tensor& u, const torch::Tensor& truth) {
          return (u - truth).norm() / truth.norm();
        });
    auto trainer = job.trainer(rt, [&](tl::Step& step, const tl::Batch& batch) {
      const torch::AutoGradMode derivatives(true);  // in validation too
      const auto at = batch.input.detach().requires_grad_();
      const auto u = net(at);
      const auto loss = example::burgers_residual(u, at).square().mean();
      step.minimize(opt, loss);
      step.mean("loss", loss);
      step.metric(relative_error, u, batch.target);
    });
    trainer.add(tl::Progress({.every_epochs = 20}));
    trainer.validate_on("valid", tl::Loader(tl::tensors(grid, example::burgers_solution(grid)),
                                            {.batch_size = 2048}));

    const tl::Loader batches(points,
                             {.batch_size = job.batch_size, .shuffle = true, .seed = job.seed});
    auto options = job.limits();
    options.validate_every_updates = 20 * batches.size();
    auto history = trainer.fit(batches, options);

    // L-BFGS needs the same loss each time, so all points are one batch, and an epoch is one
    // update.
    if (history.stopped_by().empty() && opt.updates() < job.updates.value_or(INT64_MAX)) {
      opt = rt.optimizer<torch::optim::LBFGS>("lbfgs", net,
                                              torch::optim::LBFGSOptions(1)
                                                  .line_search_fn("strong_wolfe")
                                                  .tolerance_grad(0)
                                                  .tolerance_change(0));
      options.epochs = job.epochs + lbfgs_updates * (accurate ? 5 : 1);
      options.validate_every_updates = 20;
      history = trainer.fit(tl::Loader(points, {.batch_size = points.size()}), options);
    }
    if (!job.finish(history, net, {grid.slice(0, 0, 1)})) return;
    job.results["error"] = history.last("valid/error");
    job.print() << "relative L2 error against the Cole-Hopf solution: "
                << history.last("valid/error") << '\n';
  });
}
