/* Says which variants can run here. Built without their flags, so it runs on any processor. */
#include <string.h>

#include "ds_cpu.h"

DS_EXPORT int64_t ds_abi(void) { return DS_ABI; }

int ds_is_amd;

#if defined(__x86_64__)
#include <cpuid.h>

static __attribute__((constructor)) void read_vendor(void) {
    unsigned a, vendor, c, d;
    ds_is_amd = __get_cpuid(0, &a, &vendor, &c, &d) && vendor == signature_AMD_ebx;
}

static int has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static int has_avx_vnni(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
}

static int has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

/* A name after a dash is an extension, which some of that variant's kernels can use. */
DS_EXPORT int ds_can_run(const char *variant) {
#if defined(__x86_64__)
    if (!strcmp(variant, "avx2")) return has_avx2();
    if (!strcmp(variant, "avx2-vnni")) return has_avx2() && has_avx_vnni();
    if (!strcmp(variant, "avx512")) return has_avx512();
    if (!strcmp(variant, "avx512-vnni")) return has_avx512() && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__)
    if (!strcmp(variant, "neon")) return 1; /* every 64-bit Arm has it */
    if (!strcmp(variant, "neon-dot")) return !!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#endif
    return !strcmp(variant, "baseline");
}
