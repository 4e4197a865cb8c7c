#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <torch/cuda.h>
#include <torch/library.h>

#include <functional>
#include <vector>

#include "tests/support/simulated_hardware.hpp"

// The simulated device's kernels: LibTorch's CPU kernels, run on the device's own memory.

namespace simulated {
namespace {

using hardware::machine;

void launch(const std::function<void()>& work) {
  const at::AutoDispatchBelowADInplaceOrView plain;
  ++counters().operations;
  work();
  if (machine().capturing != nullptr) machine().capturing->operations.push_back(work);
}

hardware::Block& block_of(const at::Tensor& tensor) {
  return machine().blocks.at(tensor.storage().mutable_data());
}

/// A CPU tensor on the same memory.
at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const auto& block = block_of(tensor);
  if (block.stream != hardware::current_stream &&
      (hardware::is_pooled(block.stream) || hardware::is_pooled(hardware::current_stream))) {
    TORCH_CHECK(block.born <= machine().waited, "a side stream's tensor was used with no event");
    TORCH_CHECK(block.recorded, "a side stream's tensor was used with no record_stream");
  }
  // A recording has only the address, and does not keep the tensor alive.
  auto* const recording = machine().capturing;
  void* const address = tensor.storage().mutable_data();
  if (recording != nullptr && block.pool != recording->pool)
    recording->borrowed[address] = block.born;
  auto data = c10::InefficientStdFunctionContext::makeDataPtr(
      address, [alive = recording != nullptr ? c10::Storage() : tensor.storage()](void*) {},
      c10::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data),
                       c10::GetDefaultCPUAllocator(), /*resizable=*/true);
  auto host = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  return host;
}

at::ScalarType supported(std::optional<at::ScalarType> dtype) {
  const auto type = c10::dtype_or_default(dtype);
  TORCH_CHECK(machine().traits.doubles || type != at::kDouble, "simulated: there are no doubles");
  return type;
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> on, std::optional<bool>) {
  const c10::OptionalDeviceGuard current(on);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(hardware::type),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           supported(dtype));
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> on, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard current(on);
  return at::detail::empty_generic(sizes, c10::GetAllocator(hardware::type),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   supported(dtype), format);
}

void take_memory(const at::Tensor& tensor, const at::Tensor& from) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(from.storage());
  impl->set_sizes_and_strides(from.sizes(), from.strides(), 0);
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  if (tensor.numel() < c10::multiply_integers(sizes)) {
    take_memory(tensor, at::empty(sizes, tensor.options(), format));
  } else if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): LibTorch's signature
}

at::Tensor& set_storage(at::Tensor& tensor, at::Storage storage, std::int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.is_cpu()) hardware::host_waits();
  if (from.is_cpu()) {
    TORCH_CHECK(machine().capturing == nullptr, "an upload during a capture");
    ++counters().uploads;
    const bool pinned = machine().pinned.contains(from.storage().data());
    if (non_blocking && pinned && hardware::is_pooled(hardware::current_stream)) {
      ++counters().side_uploads;
      counters().upload_streams |= std::uint64_t{1} << hardware::current_stream;
    }
  }
  launch([source = on_host(from), target = on_host(to)] { target.copy_(source); });
  return to;
}

/// Replaces each tensor in an argument or a result.
c10::IValue replaced(const c10::IValue& value,
                     const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, replaced(list.get(i), replace));
  return list;
}

std::vector<at::Tensor> tensors_in(const torch::jit::Stack& values) {
  std::vector<at::Tensor> tensors;
  for (const auto& value : values) {
    replaced(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  }
  return tensors;
}

c10::Device common_device(const c10::OperatorHandle& operation,
                          const std::vector<at::Tensor>& tensors) {
  std::optional<c10::Device> common;
  for (const auto& tensor : tensors) {
    if (tensor.is_cpu() && tensor.dim() == 0) continue;  // a number, as CUDA allows too
    TORCH_CHECK(common.value_or(tensor.device()) == tensor.device(), operation.schema().name(),
                " mixes devices: ", common.value_or(tensor.device()), " and ", tensor.device());
    common = tensor.device();
  }
  return common.value_or(device(hardware::current_device));
}

/// As cuBLAS takes a workspace for each stream, and cuDNN times its kernels for each new problem.
void set_libraries_up(const std::string& operation, const torch::jit::Stack& arguments) {
  if (operation == "aten::mm" || operation == "aten::addmm") {
    const auto workspace =
        machine().workspaces.try_emplace(hardware::current_stream, ++machine().clock).first->second;
    if (machine().capturing != nullptr) machine().capturing->workspace = workspace;
  } else if (operation.starts_with("aten::convolution")) {
    auto problem = operation;
    for (const auto& value : arguments) {
      if (!value.isTensor()) problem += c10::str(value);
      else if (value.toTensor().defined()) problem += c10::str(value.toTensor().sizes());
    }
    TORCH_CHECK(!machine().searched.insert(problem).second || machine().capturing == nullptr,
                "a convolution searched for its kernel during a capture");
  }
}

void run_on_host(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const auto& schema = operation.schema();
  auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  const auto given = tensors_in(arguments);
  const auto where = common_device(operation, given);
  set_libraries_up(schema.name(), arguments);
  std::map<const void*, at::Tensor> host_of, device_of;
  for (const auto& tensor : given) {
    const auto& host =
        host_of.try_emplace(tensor.unsafeGetTensorImpl(), on_host(tensor)).first->second;
    device_of[host.unsafeGetTensorImpl()] = tensor;
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    arguments[i] = replaced(arguments[i], [&](const at::Tensor& tensor) {
      return host_of[tensor.unsafeGetTensorImpl()];
    });
    if (schema.arguments()[i].name() == "generator" && arguments[i].isNone()) {
      arguments[i] = hardware::generator(where.index());
    }
  }
  // A kernel that takes no generator, such as dropout's, still draws from its device's.
  const auto trade_generators = [index = where.index(),
                                 hidden = operation.hasTag(at::Tag::nondeterministic_seeded) &&
                                          !schema.argumentIndexWithName("generator")] {
    if (!hidden) return;
    auto own = hardware::generator(index), usual = at::detail::getDefaultCPUGenerator();
    const auto state = own.get_state();
    own.set_state(usual.get_state());
    usual.set_state(state);
  };
  const auto call = [operation, arguments, trade_generators] {
    auto values = arguments;
    trade_generators();
    operation.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &values);
    trade_generators();
    return values;
  };

  const at::AutoDispatchBelowADInplaceOrView plain;
  ++counters().operations;
  const auto results = call();
  std::vector<at::Tensor> outputs;
  for (const auto& result : results) {
    if (result.isScalar() || schema.name() == "aten::nonzero" ||
        schema.name() == "aten::masked_select") {
      hardware::host_waits();
    }
    stack->push_back(replaced(result, [&](const at::Tensor& host) {
      auto tensor = device_of[host.unsafeGetTensorImpl()];
      const bool in_place = tensor.defined() && tensor.sizes() == host.sizes() &&
                            tensor.const_data_ptr() == host.const_data_ptr();
      if (!in_place) {
        const auto fresh = at::empty_like(host, host.options().device(where));
        on_host(fresh).copy_(host);
        if (tensor.defined()) take_memory(tensor, fresh);
        else tensor = fresh;
      }
      outputs.push_back(in_place ? at::Tensor() : on_host(tensor));
      return tensor;
    }));
  }
  if (machine().capturing == nullptr) return;
  machine().capturing->operations.emplace_back([call, outputs] {
    const auto fresh = tensors_in(call());
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].defined()) outputs[i].copy_(fresh[i]);
    }
  });
}

void banned(const c10::OperatorHandle& operation, torch::jit::Stack*) {
  TORCH_CHECK(false, operation.schema().name(), " is unsafe to autocast");
}

torch::CppFunction host_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&run_on_host>();
}

std::unique_ptr<torch::Library> library(const char* space, c10::DispatchKey key) {
  return std::make_unique<torch::Library>(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void register_kernels() {
  static const auto fallback = library("_", c10::DispatchKey::PrivateUse1);
  fallback->fallback(host_kernel());
  static const auto kernels = library("aten", c10::DispatchKey::PrivateUse1);
  kernels->impl("empty.memory_format", &empty);
  kernels->impl("empty_strided", &empty_strided);
  kernels->impl("resize_", &resize);
  kernels->impl("set_.source_Storage_storage_offset", &set_storage);
  kernels->impl("_copy_from", &copy_from);
  kernels->impl("as_strided", &at::native::as_strided_tensorimpl);
  kernels->impl(
      "view", static_cast<at::Tensor (*)(const at::Tensor&, c10::IntArrayRef)>(&at::native::view));
  kernels->impl("view_as_real", &at::native::view_as_real);
  kernels->impl("_reshape_alias", &at::native::_reshape_alias);
  kernels->impl("record_stream",
                [](at::Tensor& tensor, at::Stream) { block_of(tensor).recorded = true; });
  kernels->impl("_has_compatible_shallow_copy_type",
                [](const at::Tensor&, const at::Tensor&) { return true; });
  for (const auto* name :
       {"convolution", "convolution_backward", "mse_loss", "native_group_norm"}) {
    kernels->impl(name, host_kernel());
  }

  static const auto uncast = library("_", c10::DispatchKey::AutocastPrivateUse1);
  uncast->fallback(torch::CppFunction::makeFallthrough());
  static const auto cast = library("aten", c10::DispatchKey::AutocastPrivateUse1);
  auto& m = *cast;
  KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  cast->impl("binary_cross_entropy", torch::CppFunction::makeFromBoxedFunction<&banned>());
}

}  // namespace

bool install() {
  static const bool installed = [] {
    if (torch::cuda::is_available()) return false;
    c10::register_privateuse1_backend("sim");
    static hardware::Guard guard;
    static hardware::Memory memory;
    static hardware::Hooks hooks;
    static const c10::impl::DeviceGuardImplRegistrar registrar(hardware::type, &guard);
    c10::SetAllocator(hardware::type, &memory);
    at::RegisterPrivateUse1HooksInterface(&hooks);
    register_kernels();
    set_fused_kernels(true);
    return true;
  }();
  return installed;
}

void set_fused_kernels(bool present) {
  static std::unique_ptr<torch::Library> kernels;
  kernels.reset();
  if (!present) return;
  kernels = library("aten", c10::DispatchKey::PrivateUse1);
  for (const auto* name : {"_fused_sgd_", "_fused_adam_", "_fused_adamw_"}) {
    kernels->impl(name, host_kernel());
  }
}

torch::Device device(int index) { return {hardware::type, static_cast<c10::DeviceIndex>(index)}; }
Counters& counters() { return machine().counters; }
std::int64_t used_bytes() { return machine().used; }

WithTraits::WithTraits(const Traits& traits) { machine().traits = traits; }
WithTraits::~WithTraits() { machine().traits = {}; }

}  // namespace simulated
