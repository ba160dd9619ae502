// The ops that sum along a row. A work-group takes one, and finds it in the cache on a later pass.

template <typename A, typename X> INLINE void normalize(const A &a, X x) {
    const i64 size = a.hidden_size, start = group_id() * size;
    float total = 0, squares = 0;
    FOR_ITEMS(i, start, start + size) total += x[i];
    const float mean = sum(group(), total) / size;
    FOR_ITEMS(i, start, start + size) squares += (x[i] - mean) * (x[i] - mean);
    const float scale = inverse_rms(group(), squares, size, a.eps);
    FOR_ITEMS(i, 0, size) a.out[start + i] = (x[start + i] - mean) * scale * a.weight[i] + a.bias[i];
}

KERNEL(layer_norm, rows, items_for(hidden_size)) { normalize(a, a.x); }

KERNEL(add_layer_norm, rows, items_for(hidden_size)) {
    const i64 start = group_id() * a.hidden_size;
    FOR_ITEMS(i, 0, a.hidden_size) a.residual[start + i] += a.x[start + i] + a.x_bias[i];
    normalize(a, a.residual);
}

KERNEL(add_rms_norm, rows, items_for(hidden_size)) {
    const i64 size = a.hidden_size, start = group_id() * size;
    const auto change = [&](i64 i) { return a.x[start + i] + a.x_bias.or_zero(i); };
    float squares = 0, scale = 1;
    if (a.x && a.x_weight) {
        FOR_ITEMS(i, 0, size) squares += change(i) * change(i);
        scale = inverse_rms(group(), squares, size, a.x_eps), squares = 0;
    }
    FOR_ITEMS(i, 0, size) {
        if (a.x) a.residual[start + i] += a.x_weight ? change(i) * scale * (a.x_weight[i] + a.offset) : change(i);
        squares += a.residual[start + i] * a.residual[start + i];
    }
    scale = inverse_rms(group(), squares, size, a.eps);
    FOR_ITEMS(i, 0, size) a.out[start + i] = a.residual[start + i] * scale * (a.weight[i] + a.offset);
}

// Each work-group sums the weight's gradient over its own rows. Atomics would vary from run to run.
KERNEL(rms_norm_backward, shares, items_for(hidden_size)) {
    const i64 size = a.hidden_size;
    for (i64 start = group_id() * size; start < a.rows * size; start += a.shares * size) {
        float squares = 0, along = 0;
        FOR_ITEMS(i, 0, size) {
            const float x = a.x[start + i];
            squares += x * x, along += x * a.grad[start + i] * a.weight[i];
        }
        const float scale = inverse_rms(group(), squares, size, a.eps);
        along = sum(group(), along) * scale / size;
        FOR_ITEMS(i, 0, size) {
            const float unit = a.x[start + i] * scale, grad = a.grad[start + i];
            a.grad_x[start + i] = (grad * a.weight[i] - unit * along) * scale;
            if (a.partials) a.partials[group_id() * size + i] += grad * unit;
        }
    }
}

INLINE float capped(float logit, float softcap) { return softcap ? sycl::tanh(logit / softcap) * softcap : logit; }

KERNEL(cross_entropy_forward, rows, items_for(columns)) {
    const i64 row = group_id(), start = row * a.columns, label = a.labels[row] - a.first;
    const float earlier = a.log_sums[row];
    float top = -0x1p127f, total = 0;  // finite, so that a slice of minus infinities makes no NaN
    FOR_ITEMS(i, start, start + a.columns) top = sycl::fmax(top, a.logits[i]);
    top = sycl::fmax(capped(highest(group(), top), a.softcap), earlier);
    FOR_ITEMS(i, start, start + a.columns) total += sycl::exp(capped(a.logits[i], a.softcap) - top);
    total = sum(group(), total);
    if (item_id()) return;
    a.log_sums[row] = top + sycl::log(total + sycl::exp(earlier - top));
    if (0 <= label && label < a.columns) a.chosen[row] = capped(a.logits[start + label], a.softcap);
}

KERNEL(cross_entropy_backward, rows * cdiv(columns, BLOCK)) {
    const Span s(a.columns);
    const i64 label = a.labels[s.row] - a.first;
    const float log_sum = a.log_sums[s.row], grad = a.grads[s.row];
    FOR_ITEMS(i, s.begin, s.end) {
        const float logit = capped(a.logits[s.start + i], a.softcap), share = a.softcap ? logit / a.softcap : 0;
        a.logits[s.start + i] = (sycl::exp(logit - log_sum) - (i == label)) * (1 - share * share) * grad;
    }
}

KERNEL(top_k_routing, rows, items_for(experts)) {
    const i64 start = group_id() * a.experts, results = group_id() * a.top_k;
    float last = INF, top = 0, total = 0;
    int last_expert = -1;
    for (int k = 0; k < a.top_k; k++) {  // each is the best of those that rank after the last
        float best = -INF;
        int expert = a.experts;
        FOR_ITEMS(i, 0, a.experts) {
            const float logit = a.logits[start + i], rank = logit != logit ? INF : logit;
            const bool is_left = rank < last || (rank == last && i > last_expert);
            if (is_left && (rank > best || expert == a.experts)) best = rank, expert = i;
        }
        last = highest(group(), best);
        last_expert = lowest(group(), best == last ? expert : int(a.experts));
        const float logit = a.logits[start + last_expert];
        top = k ? top : logit, total += sycl::exp(logit - top);
        if (!item_id()) a.chosen[results + k] = last_expert;
    }
    if (!a.renormalize) {
        total = 0;
        FOR_ITEMS(i, start, start + a.experts) total += sycl::exp(a.logits[i] - top);
        total = sum(group(), total);
    }
    for (i64 k = results; k < results + a.top_k && !item_id(); k++)
        a.shares[k] = sycl::exp(a.logits[start + a.chosen[k]] - top) / total;
}
