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

/* Features are read from the processor, since under zig's runtime __builtin_cpu_supports finds none. */
static int has_leaf_7(unsigned in_b, unsigned in_c) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & in_b) == in_b && (c & in_c) == in_c;
}

/* Whether the system saves these registers. It may be asked only with OSXSAVE. */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };
static int system_saves(unsigned state) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & state) == state;
}

static int has_avx2(void) {
    unsigned a, b, c, d, needed = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & needed) == needed && system_saves(YMM_STATE) &&
           has_leaf_7(bit_AVX2, 0);
}

static int has_avx_vnni(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
}

static int has_avx512(void) {
    return has_avx2() && system_saves(ZMM_STATE) &&
           has_leaf_7(bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL, 0);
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
    if (!strcmp(variant, "avx512-vnni")) return has_avx512() && has_leaf_7(0, bit_AVX512VNNI);
#elif defined(__aarch64__)
    if (!strcmp(variant, "neon")) return 1; /* every 64-bit Arm has it */
    if (!strcmp(variant, "neon-dot")) return !!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#endif
    return !strcmp(variant, "baseline");
}
