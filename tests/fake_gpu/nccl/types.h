// NCCL's data types as C++ types.
#pragma once
#include <nccl.h>

#include <bit>
#include <cstdint>

namespace emu {
struct BFloat16 {
  uint16_t bits;
  BFloat16(float value) {
    uint32_t wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // NaN, or to the nearest even
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// Calls `act` with a zero of that type.
template <class Act>
void with_type(ncclDataType_t type, Act act) {
  switch (type) {
    case ncclInt8:
      return act(int8_t());
    case ncclInt32:
      return act(int32_t());
    case ncclUint32:
      return act(uint32_t());
    case ncclInt64:
      return act(int64_t());
    case ncclUint64:
      return act(uint64_t());
    case ncclFloat16:
      return act(_Float16());
    case ncclFloat32:
      return act(float());
    case ncclFloat64:
      return act(double());
    case ncclBfloat16:
      return act(BFloat16(0));
    default:
      return act(uint8_t());
  }
}

inline size_t bytes(size_t count, ncclDataType_t type) {
  with_type(type, [&](auto zero) { count *= sizeof zero; });
  return count;
}
}  // namespace emu
