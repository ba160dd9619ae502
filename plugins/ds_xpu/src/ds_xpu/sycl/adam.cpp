// The Adams. All but `bare_adam` take every tensor of a batch in one launch, from an AddressTable.

enum { PARAMS, MASTERS, EXP_AVGS, EXP_AVG_SQS, MAX_EXP_AVG_SQS, STEPS, SIZES, BLOCKS };  // its rows
enum { REMAINDERS = MASTERS, SCALES = MAX_EXP_AVG_SQS };                                 // for LeanAdamW

// The block of one tensor that this work-group takes.
struct Block {
    Array<i64> table;
    i64 count, tensor, begin, end;

    template <typename A> explicit Block(const A &a) : table(a.table), count(a.count) {
        tensor = search(count, group_id(), [&](i64 i) { return table[BLOCKS * count + i]; });
        begin = (group_id() - row(BLOCKS)) * a.block_size, end = sycl::min(begin + a.block_size, row(SIZES));
    }
    i64 row(int which) const { return table[which * count + tensor]; }
    template <typename T> Array<T> array(int which) const { return {row(which)}; }
};

template <typename A> INLINE float factor_of(const A &a) { return a.sign * (a.grad_factor ? a.grad_factor[0] : 1); }

struct Step {
    float count, keep, step_size, unbias2, eps;

    template <typename A> Step(const A &a, const Block &block) : count(block.array<float>(STEPS)[0]), eps(a.eps) {
        const float lr = a.lr_tensor ? a.lr_tensor[0] : a.lr;
        // expm1 keeps 1 - beta^step accurate without doubles.
        keep = 1 - lr * a.decay, step_size = lr / -sycl::expm1(count * a.log_beta1);
        unbias2 = 1 / sycl::sqrt(-sycl::expm1(count * a.log_beta2));
    }
    float moved(float weight, float exp_avg, float exp_avg_sq) const {
        return weight * keep - exp_avg * step_size / (sycl::sqrt(exp_avg_sq) * unbias2 + eps);
    }
};

// Two floats for each block: its sum, or if that overflows, the sum with each element times 2^-80.
KERNEL(sum_squares, blocks) {
    const Block block(a);
    const Array<typename A::grad_dtype> grads{a.grads[block.tensor]};
    float plain = 0, scaled = 0;
    FOR_ITEMS(i, block.begin, block.end) {
        const float x = grads[i];
        plain += x * x, scaled += (x * 0x1p-80f) * (x * 0x1p-80f);
    }
    plain = sum(group(), plain), scaled = sum(group(), scaled);
    if (item_id()) return;
    a.sums[2 * group_id()] = sycl::isinf(plain) ? 0 : plain;
    a.sums[2 * group_id() + 1] = sycl::isinf(plain) ? scaled : 0;
}

KERNEL(count_step, cdiv(count, BLOCK)) {
    const Span s(a.count);
    if (a.grad_factor && sycl::isnan(a.grad_factor[0])) return;
    FOR_ITEMS(i, s.begin, s.end) Array<float>{a.table[STEPS * a.count + i]}[0] += 1;
}

KERNEL(adam, blocks) {
    using Param = typename A::param_dtype;
    const float factor = factor_of(a);
    if (sycl::isnan(factor)) return;
    const Block block(a);
    const Step step(a, block);
    const Array<typename A::grad_dtype> grads{a.grads[block.tensor]};
    const auto params = block.array<Param>(PARAMS);
    const auto masters = block.array<float>(MASTERS), peaks = block.array<float>(MAX_EXP_AVG_SQS);
    const auto exp_avgs = block.array<float>(EXP_AVGS), exp_avg_sqs = block.array<float>(EXP_AVG_SQS);
    FOR_ITEMS(i, block.begin, block.end) {
        float weight = params[i], grad = grads[i] * factor;
        // A master that no longer rounds to its parameter is stale: the user wrote the latter.
        if (masters && float(Param(masters[i])) == weight) weight = masters[i];
        if (a.l2 != 0) grad += weight * a.l2;
        const float exp_avg = exp_avgs[i] = exp_avgs[i] * (1 - a.rest1) + grad * a.rest1;
        float exp_avg_sq = exp_avg_sqs[i] = exp_avg_sqs[i] * (1 - a.rest2) + grad * a.rest2 * grad;
        if (peaks) peaks[i] = exp_avg_sq = peaks[i] > exp_avg_sq || sycl::isnan(peaks[i]) ? peaks[i] : exp_avg_sq;
        params[i] = weight = step.moved(weight, exp_avg, exp_avg_sq);
        if (masters) masters[i] = weight;
    }
}

// A sub-group takes the 32 elements that share a scale. docs/lean-adamw.md describes the format.
KERNEL(lean_adamw, blocks) {
    constexpr int GROUP = 32, INFINITE = 0x7f800000, SMALLEST_SQUARE = 2 << 23, LOWEST_EXPONENT = 127 - 40;
    const float factor = factor_of(a);
    if (sycl::isnan(factor)) return;
    const Block block(a);
    const Step step(a, block);
    const Array<typename A::grad_dtype> grads{a.grads[block.tensor]};
    const auto params = block.array<typename A::param_dtype>(PARAMS);
    const auto remainders = block.array<int8>(REMAINDERS), exp_avg_codes = block.array<int8>(EXP_AVGS);
    const auto exp_avg_sq_codes = block.array<uint8>(EXP_AVG_SQS);
    const auto scales = block.array<int>(SCALES);
    const auto noise = [&](int half, unsigned stride, int bits) {
        return int((unsigned(step.count) + 1000003u * (half * LANES + lane())) * stride >> (32 - bits));
    };
    for (i64 start = block.begin + sub_group_id() * GROUP; start < block.end; start += SUB_GROUPS * GROUP) {
        const int word = scales[start / GROUP];
        float exp_avgs[2] = {}, ratios[2];
        int squares[2] = {}, top = 0, bottom = INFINITE, shift = 16, largest = 0;
        EACH(h, 2) {
            const i64 i = start + h * LANES + lane();
            if (i >= block.end) continue;
            const int code = exp_avg_sq_codes[i], old = code ? (word & ~0xffff) + ((code - 1) << (word >> 8 & 0xff)) : 0;
            float weight = params[i];
            if (remainders) {  // a zero or an infinity that the user has written takes none
                const int joined = unsigned(bits_of(weight)) + remainders[i] * 256;
                if ((joined & 0x7fffffff) < 0x7f7f8000) weight = float_of(joined);
            }
            const float grad = grads[i] * factor;
            const float exp_avg = exp_avg_codes[i] * float_of((word & 0xff) << 23) * float_of(((old >> 24) + 64) << 23);
            const float exp_avg_sq = float_of(old) * (1 - a.rest2) + grad * a.rest2 * grad;
            exp_avgs[h] = exp_avg * (1 - a.rest1) + grad * a.rest1;
            weight = step.moved(weight, exp_avgs[h], exp_avg_sq);
            if (remainders) {  // only a NaN can have bits that would carry into the sign
                const unsigned bits = (weight == weight ? bits_of(weight) : 0x7fc00000) + noise(h, 0xbb67ae85, 8);
                remainders[i] = bits >> 8, weight = float_of((bits + 0x8000) & ~0xffffu);
            }
            params[i] = weight;
            const int bits = sycl::min(bits_of(exp_avg_sq) & 0x7fffffff, INFINITE);
            if (bits >= SMALLEST_SQUARE) squares[h] = bits, top = sycl::max(top, bits), bottom = sycl::min(bottom, bits);
        }
        top = highest(sub_group(), top), bottom = sycl::min(lowest(sub_group(), bottom), top);
        for (int finer = 16; finer < 23; finer++) shift += ((top + (1 << finer) - 1) >> finer) - (bottom >> finer) > 254;
        EACH(h, 2) {
            const i64 i = start + h * LANES + lane();
            const int steps = (squares[h] + (noise(h, 0x9e3779b9, 23) >> (23 - shift))) >> shift;
            if (i < block.end) exp_avg_sq_codes[i] = squares[h] ? steps - (bottom >> shift) + 1 : 0;
            const bool is_kept = squares[h] && squares[h] < INFINITE;
            ratios[h] = is_kept ? exp_avgs[h] * float_of((190 - (steps << shift >> 24)) << 23) : 0;
            largest = sycl::max(largest, bits_of(ratios[h]) & 0x7fffffff);
        }
        // The sum carries into the exponent just where a code would pass 127.
        const int exponent = sycl::max(((highest(sub_group(), largest) + 0x1ffff) >> 23) - 6, LOWEST_EXPONENT);
        EACH(h, 2) {
            const i64 i = start + h * LANES + lane();
            const int fixed = ratios[h] * float_of((270 - exponent) << 23);  // 16 bits of fraction
            if (i < block.end) exp_avg_codes[i] = (fixed + noise(h, 0x6a09e667, 16)) >> 16;
        }
        if (!lane()) scales[start / GROUP] = bottom >> shift << shift | shift << 8 | exponent;
    }
}

KERNEL(bare_adam, cdiv(count, BLOCK)) {
    const Span s(a.count);
    FOR_ITEMS(i, s.begin, s.end) {
        float weight = a.param[i], exp_avg = a.exp_avg[i], exp_avg_sq = a.exp_avg_sq[i];
        const auto move = [&] { return exp_avg * a.step_size / (sycl::sqrt(exp_avg_sq) * a.unbias2 + a.eps); };
        if (a.undo) weight = (weight + move()) / a.keep;
        float grad = a.grad[i] * a.grad_factor;
        if (a.l2 != 0) grad += weight * a.l2;
        if (a.undo) {
            exp_avg = (exp_avg - grad * a.rest1) / (a.beta1 ? a.beta1 : 1);
            exp_avg_sq = (exp_avg_sq - grad * a.rest2 * grad) / (a.beta2 ? a.beta2 : 1);
            if (exp_avg_sq < 0) exp_avg_sq = 0;
        } else {
            exp_avg = exp_avg * a.beta1 + grad * a.rest1;
            exp_avg_sq = exp_avg_sq * a.beta2 + grad * a.rest2 * grad;
            weight = weight * a.keep - move();
        }
        a.param[i] = weight, a.exp_avg[i] = exp_avg, a.exp_avg_sq[i] = exp_avg_sq;
        if (a.copy) a.copy[i] = weight;
    }
}
