/* What all the library's sources share, and how they tell Python about their structures. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Raise it, here and in _library.py, when the meaning of anything exported changes. */
#define DS_ABI 13

#define DS_EXPORT __attribute__((visibility("default")))
#define DS_INLINE static inline __attribute__((always_inline))
#define DS_FACT DS_EXPORT __attribute__((weak)) const /* several files may state the same one */

/* A structure whose declaration Python reads from the library, so that it is stated only here.
 * Its fields are pointers, int64_t, double, float, or other such structures. A pointer to a
 * function needs a typedef. */
#define DS_STRUCT(name, ...)                      \
    typedef struct name { __VA_ARGS__ } name;     \
    DS_FACT char name##_fields[] = #__VA_ARGS__;  \
    DS_FACT int64_t name##_size = sizeof(name)

#define DS_CONSTANT(name, value) \
    enum { name = value };       \
    DS_FACT int64_t name##_value = value

/* Each file in kernels/ is compiled once for each instruction set, and its names end in that. */
#define DS_PASTE(a, b) a##b
#define DS_JOIN(a, b) DS_PASTE(a, b)
#define DS_IN_VARIANT(name) DS_JOIN(ds_##name##_, DS_VARIANT)

/* Begins an entry point, which Python calls by name with the fields of `type` as keywords.
 * Python gets the size of any scratch that it could not have, or else 0. */
#define DS_ENTRY(name, type)                                                   \
    DS_FACT char ds_##name##_takes[] = #type;                                  \
    static void name##_entry(const type *args, int64_t threads);               \
    DS_EXPORT int64_t DS_IN_VARIANT(name)(const type *args, int64_t threads) { \
        name##_entry(args, threads);                                           \
        return ds_take_shortfall();                                            \
    }                                                                          \
    static void name##_entry(const type *args, int64_t threads)

/* Aligned memory of the calling thread, valid until it asks again. Every call reuses it, so it
 * stays in the cache. If this returns NULL, the entry point returns at once. */
void *ds_scratch(int64_t bytes);
int64_t ds_take_shortfall(void);

/* For tuning only: no result may depend on it. */
extern __attribute__((visibility("hidden"))) int ds_is_amd;

enum { DS_F32, DS_BF16, DS_F16, /* only for reductions: */ DS_F64, DS_I64, DS_I32, DS_I8, DS_U8, DS_BOOL };
enum { DS_SUM, DS_AVG, DS_MIN, DS_MAX, DS_PRODUCT, /* only for integers: */ DS_BAND, DS_BOR, DS_BXOR };

DS_INLINE int64_t ds_element_size(int dtype) {
    if (dtype >= DS_I8) return 1;
    return dtype == DS_BF16 || dtype == DS_F16 ? 2 : dtype == DS_F64 || dtype == DS_I64 ? 8 : 4;
}
DS_INLINE int64_t ds_min(int64_t a, int64_t b) { return a < b ? a : b; }
DS_INLINE int64_t ds_max(int64_t a, int64_t b) { return a > b ? a : b; }
DS_INLINE int64_t ds_round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

/* Combines the sources in order, on one thread. `out` may be one of them. */
typedef void ds_reduce(void *out, const void *const *sources, int n, int dtype, int op,
                       int64_t count);

typedef void ds_work(const void *context, int64_t begin, int64_t end);

/* Runs work(context, begin, end) on an even share of [0, count) in each of up to `threads`. */
void ds_parallel(ds_work *work, const void *context, int64_t count, int64_t threads);

/* The same for independent rows, on one thread if they are too small to pay for waking others. */
DS_INLINE void ds_each_row(ds_work *work, const void *context, int64_t rows, int64_t row_elements,
                           int64_t threads) {
    ds_parallel(work, context, rows, rows * row_elements < 16384 ? 1 : threads);
}
