// Real numbers. Each operator's CUDA kernel runs dry, for its checks, allocations and host syncs. Then its CPU kernel
// is queued on the same stream, on aliases of the same memory. So the host doesn't wait, and no stream needs the GIL.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include <set>
#include <shared_mutex>

#include "../emulator.h"

void install_sync_batch_norm(torch::Library& library);

namespace {
using at::Tensor, c10::IValue, torch::jit::Stack;

// These compute nothing, or only copy.
const std::set<std::string> LEFT_ALONE = {"aten::empty",     "aten::empty_strided",       "aten::resize_",
                                          "aten::set_",      "aten::record_stream",       "aten::_local_scalar_dense",
                                          "aten::is_set_to", "aten::_efficientzerotensor"};

// Streams outlive main(), and must stop computing before torch's globals go.
std::shared_mutex& computing = *new std::shared_mutex;
bool is_exiting = false;

Tensor host_alias(const Tensor& tensor) {
  if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
  if (!tensor.is_cuda()) return tensor.detach().clone();  // a kernel's arguments are read at its launch
  auto options = at::TensorOptions(tensor.dtype());
  if (!tensor.numel()) return at::empty(tensor.sizes(), options);
  Tensor alias = at::from_blob(emu::host_address(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// Also turns a device argument into the CPU.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& convert) {
  if (value.isTensor()) return convert(value.toTensor());
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& each : value.toListRef()) list.push_back(map_tensors(each, convert));
  return list;
}

Stack host_aliases(Stack values) {
  for (IValue& each : values) each = map_tensors(each, host_alias);
  return values;
}

std::vector<Tensor> tensors_in(const Stack& values) {
  std::vector<Tensor> found;
  for (const IValue& each : values) {
    map_tensors(each, [&](const Tensor& tensor) {
      found.push_back(tensor);
      return tensor;
    });
  }
  return found;
}

// The same seed and offset give the same numbers, and the host's generator is left alone.
void use_cpu_generator(const c10::FunctionSchema& schema, Stack& arguments) {
  auto index = schema.argumentIndexWithName("generator");
  if (!index) return;
  IValue& generator = arguments[*index];
  at::Generator source =
      generator.isNone() ? at::globalContext().defaultGenerator(c10::kCUDA) : generator.toGenerator();
  uint64_t offset = 0;
  try {
    offset = source.get_offset();
  } catch (const c10::Error&) {  // it can't be read during a capture
  }
  generator = at::detail::createCPUGenerator(source.current_seed() * 1000003 + offset);
}

// Runs on the stream's thread.
void compute(const c10::OperatorHandle& op, const Stack& inputs, const std::vector<Tensor>& outputs) {
  std::shared_lock lock(computing);
  if (is_exiting) return;
  try {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    Stack values = inputs;
    op.callBoxed(values);
    auto results = tensors_in(values);
    for (size_t index = 0; index < outputs.size(); index++) {
      const Tensor &output = outputs[index], &result = results[index];
      if (!output.defined() || !result.defined() || result.numel() != output.numel()) continue;
      if (result.const_data_ptr() != output.const_data_ptr()) output.copy_(result.reshape(output.sizes()));
    }
  } catch (const std::exception& error) {
    emu::count("kernels.lost");
    fprintf(stderr, "emu: %s failed on the CPU: %.300s\n", op.schema().name().c_str(), error.what());
  }
}

// For an operator whose result, or its size, the host needs. On a GPU too it waits for these.
void compute_now(const c10::OperatorHandle& op, const Stack& arguments, Stack* stack) {
  c10::Device device(c10::kCUDA);
  for (const Tensor& each : tensors_in(arguments))
    if (each.defined() && each.is_cuda()) device = each.device();
  c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device).synchronize();
  Stack values = host_aliases(arguments);
  op.callBoxed(values);
  torch::jit::drop(*stack, arguments.size());
  auto to_device = [&](const Tensor& result) {
    Tensor output = at::empty(result.sizes(), result.options().device(device));
    host_alias(output).copy_(result);
    return output;
  };
  for (const IValue& each : values) stack->push_back(map_tensors(each, to_device));
}

struct DryRunScope : emu::DryRun {
  DryRunScope() { emu::dry_run() = this; }
  ~DryRunScope() { emu::dry_run() = nullptr; }
};

// Takes the place of one operator's CUDA kernel.
struct Kernel : c10::OperatorKernel {
  c10::SafeKernelFunction original;
  bool is_copy, host_needs_result;

  Kernel(const c10::OperatorHandle& op) : original(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)) {
    is_copy = op.schema().name() == "aten::copy_";
    host_needs_result = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
    host_needs_result &= op.schema().name() != "aten::index" && !op.schema().is_mutable();  // index calls nonzero
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    Stack arguments(stack->end() - op.schema().arguments().size(), stack->end());
    if (host_needs_result) return compute_now(op, arguments, stack);
    // The outermost operator computes for those that it calls, and a copy between devices is a real cudaMemcpy.
    if (emu::dry_run() || (is_copy && arguments[0].toTensor().device() != arguments[1].toTensor().device()))
      return original.callBoxed(op, keys, stack);
    CUstream_st* stream = run_dry(op, keys, stack);
    if (!stream) return;
    c10::impl::ExcludeDispatchKeyGuard unseen(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::python_ks);
    use_cpu_generator(op.schema(), arguments);
    auto outputs = tensors_in(host_aliases(Stack(stack->end() - op.schema().returns().size(), stack->end())));
    emu::launch(stream, [op, outputs, inputs = host_aliases(arguments)] { compute(op, inputs, outputs); });
  }

  // The stream on which the original launches, or null if it launches nothing.
  CUstream_st* run_dry(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    DryRunScope run;
    original.callBoxed(op, keys, stack);
    return run.stream;
  }
};

bool needs_emulation(const c10::OperatorHandle& op) {
  const c10::OperatorName& name = op.operator_name();
  if (name.getNamespace() != "aten" || LEFT_ALONE.count(name.name)) return false;
  const auto& returns = op.schema().returns();
  bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  return !is_view && (op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) || name.name == "aten::copy_");
}
}  // namespace

extern "C" void emu_install_kernels() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard overriding_is_meant(&silence);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !needs_emulation(*op)) continue;
    auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(*op));
    library.impl(c10::toString(name).c_str(), torch::dispatch(c10::kCUDA, std::move(kernel)));
  }
  install_sync_batch_norm(library);
  atexit([] {
    std::unique_lock lock(computing);
    is_exiting = true;
  });
}
