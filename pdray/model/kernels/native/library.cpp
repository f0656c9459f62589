// The table of kernels that native_library.py loads.

#include "attention.h"
#include "delta.h"
#include "fp8.h"
#include "invariant_attention.h"
#include "invariant_linear.h"
#include "linear.h"
#include "token_ops.h"

template <class T> constexpr auto linear_if_fastest() -> decltype(&linear<T>) {
#ifndef __AMX_BF16__  // oneDNN uses those matrix units, which are several times faster
    if constexpr (PER_WORD<T> == 2) return linear<T>;
#endif
#ifdef __AVX2__
    if constexpr (std::is_same_v<T, float>) return linear<T>;
#endif
    return nullptr;
}

template <class T> struct Table {
    void* kernels[9] = {(void*)add_rms_norm<T>, (void*)rotate_and_store<T>, (void*)silu_mul<T>, (void*)delta_rule<T>,
                        (void*)linear_fp8<T>, (void*)expand_fp8<T>,
#ifdef INVARIANT
                        (void*)invariant_attend<T>, (void*)invariant_linear<T>, (void*)invariant_linear<T, float>};
#else
                        (void*)attend<T>, (void*)linear_if_fastest<T>(), (void*)linear<T, float>};
#endif
};

EXPORT Table<float> float32;
EXPORT Table<BFloat16> bfloat16;
EXPORT Table<Float16> float16;
