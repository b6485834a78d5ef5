// What the model of CUDA offers to those of NCCL and of torch's operators.
#pragma once
#include <cstdint>
#include <functional>

struct CUstream_st;

namespace emu {
using Task = std::function<void()>;

// A device pointer is its memory's address less this, so that host code that reads it crashes, as on a GPU.
constexpr uintptr_t DEVICE_SHIFT = 1ull << 46;
inline bool is_on_device(const void* pointer) { return uintptr_t(pointer) >> 44 == 3; }
inline char* host_address(const void* pointer) { return (char*)pointer + (is_on_device(pointer) ? DEVICE_SHIFT : 0); }

// While a thread has one, its kernels and its copies to the device do nothing but leave their stream here.
struct DryRun {
  CUstream_st* stream = nullptr;
};
DryRun*& dry_run();

// Turns a handle of the default stream into the stream of this thread's device.
CUstream_st* resolve(CUstream_st* stream);
void launch(CUstream_st* stream, Task kernel);

// Adds one to a count of emugpu.stats().
void count(const char* what);
long setting(const char* variable, long otherwise);
}  // namespace emu
