// The calls of cuBLAS that give a result or name a stream. `compile` makes the rest, which succeed and do nothing.
#include "state.h"

using namespace emu;

extern "C" {
int cublasCreate_v2(void** handle) {
  *handle = new char;
  return 0;
}

// torch sets the stream before each product, so this call stands for the product's launch.
int cublasSetStream_v2(void*, cudaStream_t stream) { return dry_run() ? note_kernel(nullptr, stream) : 0; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   size_t, cudaStream_t stream) {
  return note_kernel(nullptr, stream);
}
}
