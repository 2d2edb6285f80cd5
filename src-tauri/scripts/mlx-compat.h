/* Force-included into mlx-c on Linux, where it lacks two things. */
#pragma once

/* mlx-c declares its half types on Arm only. It passes them by pointer alone. */
#ifndef __aarch64__
#include <stdint.h>
#define HAS_FLOAT16
#define HAS_BFLOAT16
#ifdef PERCH_BINDGEN
typedef __fp16 float16_t;
#else
typedef uint16_t float16_t;
#endif
typedef uint16_t bfloat16_t;
#endif

/* GCC 12 has no std::format. */
#if defined(__cplusplus) && !__has_include(<format>)
#define FMT_HEADER_ONLY
#include <fmt/format.h>
namespace std {
using fmt::format;
}
#endif
