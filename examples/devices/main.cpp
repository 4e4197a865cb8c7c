#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <torchloop/device_guard.hpp>

#include "examples/common/job.hpp"

#ifdef TORCHLOOP_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#endif

namespace {

struct Hardware {
  std::string name = "name unknown";
  double bytes = 0;
};

Hardware hardware_of(torch::Device device) {
  Hardware hardware;
  if (device.is_cpu()) {
    std::ifstream info("/proc/cpuinfo");
    for (std::string line; std::getline(info, line);) {
      if (line.starts_with("model name")) hardware.name = line.substr(line.find(':') + 2);
    }
    hardware.bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE));
  }
#ifdef TORCHLOOP_WITH_CUDA
  if (device.is_cuda()) {
    const auto* properties = at::cuda::getDeviceProperties(device.index());
    hardware = {properties->name, static_cast<double>(properties->totalGlobalMem)};
  }
#endif
  return hardware;
}

std::vector<std::string> precisions_of(torch::Device device) {
  std::vector<std::string> names{"fp32"};
  for (const auto& [precision, name] :
       {std::pair{tl::Precision::bf16, "bf16"}, {tl::Precision::fp16, "fp16"}}) {
    try {
      const tl::Runtime rt({.device = device, .precision = precision, .group = tl::alone()});
      const bool emulated = rt.describe().find("emulated") != std::string::npos;
      names.push_back(name + std::string(emulated ? " (emulated)" : ""));
    } catch (const tl::Failure&) {
      continue;  // the device lacks it
    }
  }
  return names;
}

void there_and_back(std::ostream& out, torch::Device device) {
  auto input = torch::randn({8, 4});
  torch::nn::Linear model(4, 3);
  torch::nn::CrossEntropyLoss loss(torch::nn::CrossEntropyLossOptions().weight(torch::ones(3)));
  const auto show = [&](const char* when) {
    out << "  " << when << ": tensor on " << input.device() << ", model on "
        << model->weight.device() << ", the loss's class weights on " << loss->weight.device()
        << '\n';
  };
  out << "with tl::DeviceGuard(\"" << device << "\", tensor, model, loss):\n";
  show("before");
  {
    const tl::DeviceGuard guard(device, input, model, loss);
    show("inside");
    const auto value = loss(model(input), guard(torch::randint(3, {8})));
    out << "  the loss is " << value.item<double>() << ", computed on " << value.device() << '\n';
  }
  show("after");
}

}  // namespace

int main(int argc, char** argv) {
  example::Job job("Shows the devices that are here, and moves things to one and back.", {});

  return job.run(argc, argv, [&](const tl::Runtime& rt) {
    for (const auto device : tl::devices()) {
      const auto [name, bytes] = hardware_of(device);
      const auto precisions = precisions_of(device);
      job.results["devices"][device.str()] = {
          {"name", name}, {"memory", bytes}, {"precisions", precisions}};
      job.print() << device << ": " << name << ", "
                  << (bytes > 0 ? c10::str(std::round(bytes / 1e8) / 10, " GB") : "memory unknown")
                  << ", " << c10::Join(", ", precisions) << '\n';
    }
    job.print() << "\"auto\" picks " << tl::Runtime({.group = tl::alone()}).describe() << '\n';
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    job.print() << "CUDA_VISIBLE_DEVICES is "
                << (visible == nullptr
                        ? "not set, so CUDA may use every GPU"
                        : c10::str('"', visible, "\": only those GPUs are seen, as cuda:0 and up"))
                << '\n';
    there_and_back(job.print(), rt.device());
  });
}
