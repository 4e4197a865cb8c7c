// Turns the Fortran compiler's descriptors of arrays into tl_arrays, for torchloop.f90.

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpedantic"  // it has a flexible array
#include TORCHLOOP_FORTRAN_BINDING
#pragma GCC diagnostic pop

#include "torchloop.h"

/// Returns the arrays that `given` stands for: itself, written to `own`, or those that it is a list
/// of.
extern "C" const tl_array* tl_fortran_arrays(const CFI_cdesc_t* given, tl_array* own, int* count) {
  *count = given != nullptr ? 1 : 0;
  if (given == nullptr) return nullptr;
  if (given->type == CFI_type_struct && given->elem_len == sizeof(tl_array) &&
      (given->rank == 0 || (given->rank == 1 && given->dim[0].sm == sizeof(tl_array)))) {
    if (given->rank == 1) *count = static_cast<int>(given->dim[0].extent);
    return static_cast<const tl_array*>(given->base_addr);
  }
  const auto type = given->type;
  own->type = type == CFI_type_float     ? TL_FLOAT32
              : type == CFI_type_double  ? TL_FLOAT64
              : type == CFI_type_int8_t  ? TL_INT8
              : type == CFI_type_int16_t ? TL_INT16
              : type == CFI_type_int32_t ? TL_INT32
              : type == CFI_type_int64_t ? TL_INT64
                                         : 0;
  own->data = given->base_addr;
  own->rank = static_cast<unsigned char>(given->rank);
  for (int i = 0; i < own->rank; ++i) {
    own->shape[i] = given->dim[i].extent;
    own->strides[i] = given->dim[i].sm;
  }
  own->in_fortran_order = 1;
  own->on_device = 0;
  own->stream = nullptr;
  return own;
}

namespace {

tl_array array_of(const CFI_cdesc_t* given, void* const* device_stream) {
  tl_array array{};
  int count = 0;
  tl_fortran_arrays(given, &array, &count);
  array.on_device = device_stream != nullptr ? 1 : 0;
  if (device_stream != nullptr) array.stream = *device_stream;
  return array;
}

}  // namespace

// Fortran's tl_array needs a name for each type.
extern "C" {
tl_array tl_fortran_real32(const CFI_cdesc_t* x, void* const* stream) {
  return array_of(x, stream);
}
tl_array tl_fortran_real64(const CFI_cdesc_t* x, void* const* stream) {
  return array_of(x, stream);
}
tl_array tl_fortran_int8(const CFI_cdesc_t* x, void* const* stream) { return array_of(x, stream); }
tl_array tl_fortran_int16(const CFI_cdesc_t* x, void* const* stream) { return array_of(x, stream); }
tl_array tl_fortran_int32(const CFI_cdesc_t* x, void* const* stream) { return array_of(x, stream); }
tl_array tl_fortran_int64(const CFI_cdesc_t* x, void* const* stream) { return array_of(x, stream); }
}
