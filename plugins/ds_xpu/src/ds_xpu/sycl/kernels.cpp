// The SYCL kernels. Each serves fp32, bf16 and fp16, and computes in fp32.
//
// bf16 is handled with integer arithmetic, since SYCL's own type needs a device library that
// kernels built at run time do not get. Nothing here uses double, which some Intel GPUs lack.
#include <sycl/sycl.hpp>

namespace experimental = sycl::ext::oneapi::experimental;
using i64 = long long;

// Every kernel takes the same argument. _runtime.py reads this declaration and fills it by name.
struct Arguments {
    i64 table, count, grads, grad_dtype, dtype, sums, grad_factor, lr_tensor, values, bits;
    float lr, sign, l2, decay, rest1, rest2, log_beta1, log_beta2, eps;
};

enum { F32, BF16, F16 };
enum { PARAMS, MASTERS, FIRSTS, SECONDS, PEAKS, STEPS, SIZES, BLOCKS };  // AddressTable's rows
constexpr i64 BLOCK = 4096;

#define KERNEL(name)                                                                    \
    extern "C" SYCL_EXTERNAL SYCL_EXT_ONEAPI_FUNCTION_PROPERTY(                         \
        (experimental::nd_range_kernel<1>)) void name(Arguments a)

template <typename T> static T *at(i64 address) {
    return (T *)(__attribute__((opencl_global)) T *)address;
}

static sycl::nd_item<1> item() { return sycl::ext::oneapi::this_work_item::get_nd_item<1>(); }

static unsigned short narrow(float value, i64 dtype) {
    if (dtype == F16) return sycl::bit_cast<unsigned short>(sycl::half(value));
    unsigned bits = sycl::bit_cast<unsigned>(value);
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static float widen(unsigned short bits, i64 dtype) {
    if (dtype == F16) return sycl::bit_cast<sycl::half>(bits);
    return sycl::bit_cast<float>(unsigned(bits) << 16);
}

static float load(i64 address, i64 dtype, i64 i) {
    return dtype == F32 ? at<float>(address)[i] : widen(at<unsigned short>(address)[i], dtype);
}

static void store(i64 address, i64 dtype, i64 i, float value) {
    if (dtype == F32) at<float>(address)[i] = value;
    else at<unsigned short>(address)[i] = narrow(value, dtype);
}

// The block of one tensor that this work-group takes.
struct Block {
    const i64 *table;
    i64 count, tensor = 0, begin, end;

    explicit Block(const Arguments &a) : table(at<i64>(a.table)), count(a.count) {
        i64 group = item().get_group(0);
        for (i64 high = count; high - tensor > 1;) {
            i64 middle = (tensor + high) / 2;
            if (table[BLOCKS * count + middle] <= group) tensor = middle;
            else high = middle;
        }
        begin = (group - row(BLOCKS)) * BLOCK;
        end = sycl::min(begin + BLOCK, row(SIZES));
        begin += item().get_local_id(0);
    }
    i64 row(int which) const { return table[which * count + tensor]; }
};

static float grad_factor(i64 address) { return address ? *at<float>(address) : 1; }

// whole: table, count, grads, grad dtype, sums. Each block gives its sum of squares as two floats:
// the sum, or if that overflows, the sum after scaling each element by 2^-80.
KERNEL(sum_squares) {
    Block block(a);
    i64 grad = at<i64>(a.grads)[block.tensor];
    float plain = 0, scaled = 0;
    for (i64 i = block.begin; i < block.end; i += item().get_local_range(0)) {
        float x = load(grad, a.grad_dtype, i);
        plain += x * x;
        scaled += (x * 0x1p-80f) * (x * 0x1p-80f);
    }
    plain = sycl::reduce_over_group(item().get_group(), plain, sycl::plus<float>());
    scaled = sycl::reduce_over_group(item().get_group(), scaled, sycl::plus<float>());
    if (item().get_local_id(0) == 0) {
        float *sums = at<float>(a.sums) + 2 * item().get_group(0);
        sums[0] = sycl::isinf(plain) ? 0 : plain;
        sums[1] = sycl::isinf(plain) ? scaled : 0;
    }
}

// whole: table, count, grad factor
KERNEL(count_step) {
    i64 tensor = item().get_global_id(0), count = a.count;
    if (tensor < count && !sycl::isnan(grad_factor(a.grad_factor)))
        *at<float>(at<i64>(a.table)[STEPS * count + tensor]) += 1;
}

// whole: table, count, grads, grad dtype, param dtype, grad factor, lr tensor
// real: lr, sign, l2, decay, 1 - beta1, 1 - beta2, log beta1, log beta2, eps
KERNEL(update) {
    float factor = grad_factor(a.grad_factor) * a.sign;
    if (sycl::isnan(factor)) return;
    Block block(a);
    i64 grads = at<i64>(a.grads)[block.tensor], params = block.row(PARAMS), dtype = a.dtype;
    float *masters = at<float>(block.row(MASTERS)), *peaks = at<float>(block.row(PEAKS));
    float *firsts = at<float>(block.row(FIRSTS)), *seconds = at<float>(block.row(SECONDS));
    float lr = a.lr_tensor ? *at<float>(a.lr_tensor) : a.lr, step = *at<float>(block.row(STEPS));
    float l2 = a.l2, keep = 1 - lr * a.decay, rest1 = a.rest1, rest2 = a.rest2;
    // expm1 keeps 1 - beta^step accurate without doubles.
    float step_size = lr / -sycl::expm1(step * a.log_beta1);
    float unbias2 = 1 / sycl::sqrt(-sycl::expm1(step * a.log_beta2));
    bool amsgrad = block.row(PEAKS) != 0;
    for (i64 i = block.begin; i < block.end; i += item().get_local_range(0)) {
        float weight = load(params, dtype, i);
        // A master that no longer rounds to its parameter is stale: the user wrote the latter.
        if (dtype != F32 && widen(narrow(masters[i], dtype), dtype) == weight) weight = masters[i];
        float grad = load(grads, a.grad_dtype, i) * factor;
        if (l2 != 0) grad += weight * l2;
        float first = firsts[i] = firsts[i] * (1 - rest1) + grad * rest1;
        float second = seconds[i] = seconds[i] * (1 - rest2) + grad * rest2 * grad;
        if (amsgrad) peaks[i] = second = peaks[i] > second || sycl::isnan(peaks[i]) ? peaks[i] : second;
        weight = weight * keep - first * step_size / (sycl::sqrt(second) * unbias2 + a.eps);
        if (dtype != F32) masters[i] = weight;
        store(params, dtype, i, weight);
    }
}

// whole, for both: values, bits, count, dtype
KERNEL(packbits) {
    i64 byte = item().get_global_id(0), count = a.count;
    if (byte * 8 >= count) return;
    unsigned packed = 0;
    for (i64 i = byte * 8; i < sycl::min(byte * 8 + 8, count); i++) {
        // On the bits, since a device may flush subnormals: +0 to +inf, or -0.
        unsigned bits = sycl::bit_cast<unsigned>(load(a.values, a.dtype, i));
        packed |= unsigned(bits <= 0x7f800000 || bits == 0x80000000) << (7 - i % 8);
    }
    at<unsigned char>(a.bits)[byte] = packed;
}

KERNEL(unpackbits) {
    i64 i = item().get_global_id(0);
    if (i < a.count)
        store(a.values, a.dtype, i, at<unsigned char>(a.bits)[i / 8] >> (7 - i % 8) & 1 ? 1 : -1);
}
