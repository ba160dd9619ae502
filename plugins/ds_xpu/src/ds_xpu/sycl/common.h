// What every kernel may use. Kernels compute in fp32, since some Intel GPUs have no double.
//
// A kernel is a template on its argument `a`, which _launcher.py declares from the op's operands
// and sizes. Only the kernel that is launched is instantiated, and so compiled.
//
// These headers compile in half the time of the whole sycl.hpp.
#include <sycl/builtins.hpp>
#include <sycl/ext/oneapi/free_function_queries.hpp>
#include <sycl/ext/oneapi/kernel_properties/properties.hpp>
#include <sycl/ext/oneapi/experimental/work_group_memory.hpp>
#include <sycl/group_algorithm.hpp>
#include <sycl/group_barrier.hpp>
#include <sycl/half_type.hpp>

// After the name, the launcher reads how many work-groups there are. It may go on to say how many
// items each has, and how many floats they share as `local`. Those come as an argument, since the
// 2026.0 runtime crashes on building a kernel that declares its own.
#define KERNEL(name, ...) template <typename A> static void name(const A &a, float *local = nullptr)
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("unroll")

using i64 = long long;

// Every Intel GPU has sub-groups of 16. A work-group takes a BLOCK of an elementwise op.
constexpr int LANES = 16, ITEMS = 256, SUB_GROUPS = ITEMS / LANES, BLOCK = 1024;
constexpr float INF = __builtin_inff(), NOT_A_NUMBER = __builtin_nanf("");

INLINE int bits_of(float value) { return sycl::bit_cast<int>(value); }
INLINE float float_of(int bits) { return sycl::bit_cast<float>(bits); }
INLINE i64 cdiv(i64 count, i64 size) { return (count + size - 1) / size; }

// The dtypes, by torch's names. SYCL's own bfloat16 needs a device library that kernels built at
// run time do not get, and its half would compute in 16 bits.
struct bfloat16 {
    unsigned short bits;
    bfloat16(float value) {
        unsigned wide = bits_of(value);
        bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    operator float() const { return float_of(unsigned(bits) << 16); }
};
struct float16 {
    sycl::half narrow;
    float16(float value) : narrow(value) {}
    operator float() const { return narrow; }
};
using float32 = float;
using int64 = i64;
using int32 = int;
using int16 = short;
using int8 = signed char;
using uint8 = unsigned char;

// A tensor in device memory. One that was left out is false.
template <typename T> struct Array {
    i64 address;
    T &operator[](i64 i) const { return ((T *)(__attribute__((opencl_global)) T *)address)[i]; }
    explicit operator bool() const { return address; }
    float or_zero(i64 i) const { return address ? float((*this)[i]) : 0; }
};

INLINE sycl::nd_item<1> item() { return sycl::ext::oneapi::this_work_item::get_nd_item<1>(); }
INLINE sycl::group<1> group() { return item().get_group(); }
INLINE sycl::sub_group sub_group() { return item().get_sub_group(); }
INLINE i64 group_id() { return item().get_group(0); }
INLINE int item_id() { return item().get_local_id(0); }
INLINE int lane() { return sub_group().get_local_linear_id(); }
INLINE int sub_group_id() { return sub_group().get_group_linear_id(); }
INLINE i64 global_sub_group_id() { return group_id() * SUB_GROUPS + sub_group_id(); }

template <typename G, typename T> INLINE T sum(G g, T x) { return reduce_over_group(g, x, sycl::plus<T>()); }
template <typename G, typename T> INLINE T highest(G g, T x) { return reduce_over_group(g, x, sycl::maximum<T>()); }
template <typename G, typename T> INLINE T lowest(G g, T x) { return reduce_over_group(g, x, sycl::minimum<T>()); }
template <typename T> INLINE T from_lane(T x, int from) { return group_broadcast(sub_group(), x, from); }

// Neighbouring items take neighbouring elements, so that their loads coalesce.
#define FOR_ITEMS(i, begin, end) for (i64 i = (begin) + item_id(); i < (end); i += item().get_local_range(0))
#define FOR_LANES(i, end) for (i64 i = lane(); i < (end); i += LANES)
// For an index into registers, which must be a constant.
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)

// The block of a row that this work-group takes, of `rows * cdiv(size, BLOCK)`.
struct Span {
    i64 row, start, begin, end;  // `start` is the row's first element in the tensor
    explicit Span(i64 size) : row(group_id() / cdiv(size, BLOCK)), start(row * size) {
        begin = group_id() % cdiv(size, BLOCK) * BLOCK, end = sycl::min(begin + BLOCK, size);
    }
};

INLINE float sigmoid(float x) { return 1 / (1 + sycl::exp(-x)); }

// Both activations are x times a sigmoid.
enum Activation : i64 { silu, gelu_tanh };
struct Activated {
    float value, slope;
    Activated(float x, Activation activation) {
        constexpr float FACTOR = 1.5957691216057308f, CUBIC = 0.044715f;
        const float share = sigmoid(activation == silu ? x : FACTOR * x * (1 + CUBIC * x * x));
        const float inner_slope = activation == silu ? 1 : FACTOR * (1 + 3 * CUBIC * x * x);
        value = x * share, slope = share + value * (1 - share) * inner_slope;
    }
};

// What an RMSNorm multiplies by, given this item's part of the sum of squares.
template <typename G> INLINE float inverse_rms(G g, float squares, i64 size, float eps) {
    return sycl::rsqrt(sum(g, squares) / size + eps);
}

// The last of `count` rising values that is at most `wanted`.
template <typename F> INLINE i64 search(i64 count, i64 wanted, F value) {
    i64 low = 0;
    for (i64 high = count; high - low > 1;) {
        const i64 middle = (low + high) / 2;
        if (value(middle) <= wanted) low = middle;
        else high = middle;
    }
    return low;
}
