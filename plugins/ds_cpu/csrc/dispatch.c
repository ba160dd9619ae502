/* Chooses among the variants. Built without their flags, so it runs on any processor. */
#include <string.h>

#include "ds_cpu.h"

extern const ds_kernels ds_kernels_baseline, ds_kernels_avx2, ds_kernels_avx512, ds_kernels_neon;

DS_EXPORT int64_t ds_abi(void) { return DS_ABI; }

#if defined(__x86_64__)
#include <cpuid.h>

static int has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static int has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

/* The named variant, or null if this processor cannot run it. */
DS_EXPORT const ds_kernels *ds_variant(const char *name) {
    if (!strcmp(name, "baseline")) return &ds_kernels_baseline;
#if defined(__x86_64__)
    if (!strcmp(name, "avx2") && has_avx2()) return &ds_kernels_avx2;
    if (!strcmp(name, "avx512") && has_avx512()) return &ds_kernels_avx512;
#elif defined(__aarch64__)
    if (!strcmp(name, "neon")) return &ds_kernels_neon; /* every 64-bit Arm has it */
#endif
    return NULL;
}
