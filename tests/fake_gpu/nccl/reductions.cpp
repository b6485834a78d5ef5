// The collectives that do arithmetic.
#include <algorithm>
#include <optional>

#include "communicator.h"
#include "types.h"

using namespace emu;

namespace {
struct Reduction {
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  size_t stride = 0;             // a rank gets the reduction of the elements from `stride * rank` on
  std::optional<int> root;       // if only one rank gets a result
  const char* factor = nullptr;  // of PREMUL_SUM
  bool is_for(int rank) const { return !root || rank == *root; }
};

template <class T>
T combine(ncclRedOp_t op, T total, T next) {
  switch (op) {
    case ncclProd:
      return T(total * next);
    case ncclMax:
      return std::max(total, next);
    case ncclMin:
      return std::min(total, next);
    default:
      return T(total + next);
  }
}

template <class T>
void run_reduction(ncclComm_t comm, const Reduction& call) {
  size_t size = call.count * sizeof(T);
  std::vector<std::string> parts = swap_with_all(comm, COLLECTIVES, [&](int peer) {
    std::string part = read_buffer((T*)call.input + call.stride * peer, call.is_for(peer) ? size : 0);
    T* values = (T*)part.data();
    for (size_t at = 0; call.factor && at < part.size() / sizeof(T); at++) values[at] = values[at] * *(T*)call.factor;
    return part;
  });
  if (parts.empty() || !call.is_for(comm->rank)) return;
  for (std::string& part : parts)
    if (!fit(comm, part, size)) return;
  for (size_t at = 0; at < call.count; at++) {
    T total = ((T*)parts[0].data())[at];
    for (int peer = 1; peer < comm->size; peer++) total = combine(call.op, total, ((T*)parts[peer].data())[at]);
    ((T*)host_address(call.output))[at] = call.op == ncclAvg ? T(total / T(comm->size)) : total;
  }
}

ncclResult_t submit_reduction(ncclComm_t comm, cudaStream_t stream, Reduction call) {
  if (call.type > ncclBfloat16) return fail(ncclInvalidArgument, "FP8 reductions need sm90");
  if (!call.count) return ncclSuccess;
  if (call.op >= ncclNumOps) call.factor = comm->premul_factors[call.op - ncclNumOps];
  Task kernel = [=] { with_type(call.type, [&](auto zero) { run_reduction<decltype(zero)>(comm, call); }); };
  return submit({comm, stream, kernel, call.root.value_or(0)});
}
}  // namespace

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit_reduction(comm, stream, {input, output, count, type, op});
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return submit_reduction(comm, stream, {input, output, count, type, op, /*stride=*/0, root});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return submit_reduction(comm, stream, {input, output, count, type, op, /*stride=*/count});
}

// A factor on the device is read when the kernel runs, and one on the host now.
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* factor, ncclDataType_t type, ncclScalarResidence_t where,
                                      ncclComm_t comm) {
  *op = ncclRedOp_t(ncclNumOps + comm->premul_factors.size());
  comm->premul_factors.push_back(where == ncclScalarDevice
                                     ? host_address(factor)
                                     : (new std::string(read_buffer(factor, bytes(1, type))))->data());
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }
