// CPU kernels for SyncBatchNorm's operators, which torch has for CUDA only.
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace {
using at::Tensor;
using OptionalTensor = const std::optional<Tensor>&;

Tensor by_channel(const Tensor& x) { return x.transpose(0, 1).flatten(1); }

// One value a channel, shaped to broadcast over `x`.
Tensor spread(OptionalTensor values, const Tensor& x, double otherwise = 0) {
  std::vector<int64_t> shape(x.dim(), 1);
  shape[1] = -1;
  return values && values->defined() ? values->view(shape) : x.new_full({}, otherwise);
}

std::tuple<Tensor, Tensor> local_stats(const Tensor& x, double eps) {
  return {by_channel(x).mean(1), (by_channel(x).var(1, false) + eps).rsqrt()};
}

std::tuple<Tensor, Tensor> gather_stats(const Tensor&, const Tensor& means, const Tensor& invstds,
                                        OptionalTensor running_mean, OptionalTensor running_var, double momentum,
                                        double eps, const Tensor& counts) {
  Tensor total = counts.sum(), weights = counts.view({-1, 1}) / total, mean = (means * weights).sum(0);
  Tensor variance = ((invstds.pow(-2) - eps + (means - mean).square()) * weights).sum(0);
  if (running_mean && running_mean->defined()) {
    running_mean->lerp_(mean, momentum);
    running_var->lerp_(variance * total / (total - 1), momentum);
  }
  return {mean, (variance + eps).rsqrt()};
}

Tensor normalise(const Tensor& x, OptionalTensor weight, OptionalTensor bias, const Tensor& mean, const Tensor& invstd,
                 double) {
  return (x - spread(mean, x)) * spread(invstd, x) * spread(weight, x, 1) + spread(bias, x);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward_sums(const Tensor& dy, const Tensor& x, const Tensor& mean,
                                                         const Tensor& invstd, OptionalTensor, bool, bool, bool) {
  Tensor plain = by_channel(dy).sum(1), centred = by_channel(dy * (x - spread(mean, x))).sum(1);
  return {plain, centred, centred * invstd, plain};
}

Tensor backward_input(const Tensor& dy, const Tensor& x, const Tensor& mean, const Tensor& invstd,
                      OptionalTensor weight, const Tensor& plain, const Tensor& centred, const Tensor& counts) {
  Tensor shift = spread(plain, x) + (x - spread(mean, x)) * spread(centred * invstd.square(), x);
  return (dy - shift / counts.sum()) * spread(invstd, x) * spread(weight, x, 1);
}
}  // namespace

void install_sync_batch_norm(torch::Library& library) {
  library.impl("batch_norm_stats", torch::dispatch(c10::kCPU, local_stats));
  library.impl("batch_norm_gather_stats_with_counts", torch::dispatch(c10::kCPU, gather_stats));
  library.impl("batch_norm_elemt", torch::dispatch(c10::kCPU, normalise));
  library.impl("batch_norm_backward_reduce", torch::dispatch(c10::kCPU, backward_sums));
  library.impl("batch_norm_backward_elemt", torch::dispatch(c10::kCPU, backward_input));
}
