// The ops that need no sum across elements.

KERNEL(bias_gelu, rows * cdiv(hidden_size, BLOCK)) {
    const Span s(a.hidden_size);
    FOR_ITEMS(i, s.begin, s.end) a.x[s.start + i] = Activated(a.x[s.start + i] + a.bias[i], gelu_tanh).value;
}

KERNEL(gated_activation, rows * cdiv(inner_size, BLOCK)) {
    const Span s(a.inner_size);
    FOR_ITEMS(i, s.begin, s.end) {
        const Activated gate(a.gate[s.start + i] + a.gate_bias.or_zero(i), a.activation);
        a.out[s.start + i] = gate.value * (a.up[s.start + i] + a.up_bias.or_zero(i));
    }
}

KERNEL(gated_backward, cdiv(rows * inner_size, BLOCK)) {
    const Span s(a.rows * a.inner_size);
    FOR_ITEMS(i, s.begin, s.end) {
        const Activated gate(a.gate[i], a.activation);
        const float grad = a.grad[i], up = a.up[i];
        a.grad_gate[i] = gate.slope * grad * up, a.grad_up[i] = gate.value * grad, a.out[i] = gate.value * up;
    }
}

KERNEL(sigmoid_gate, rows * cdiv(size, BLOCK)) {
    const Span s(a.size);
    FOR_ITEMS(i, s.start + s.begin, s.start + s.end) a.x[i] = a.x[i] * sigmoid(a.gate[a.gates == 1 ? s.row : i]);
}

KERNEL(rotate_heads, batch * tokens * cdiv(heads * head_dim, BLOCK)) {
    const Span s(a.heads * a.head_dim);
    const i64 table = s.row % (a.tables * a.tokens) * a.rotary_dim;
    const int half = a.rotary_dim / 2;
    FOR_ITEMS(i, s.begin, s.end) {
        const int place = int(i) % int(a.head_dim), across = place < half ? half : -half;
        float x = a.x[s.start + i];
        if (place < a.rotary_dim) {
            const float sine = a.transposed ? -a.sin[table + place + across] : a.sin[table + place];
            x = x * a.cos[table + place] + a.x[s.start + i + across] * (place < half ? -sine : sine);
        }
        a.out[s.start + i] = x;
    }
}

KERNEL(packbits, cdiv(count, BLOCK)) {
    const Span s(a.count);
    for (i64 i = s.begin + item_id(); i < s.begin + BLOCK; i += ITEMS) {
        // On the bits, since a device may flush subnormals: +0 to +inf, or -0.
        const unsigned bits = bits_of(i < s.end ? float(a.source[i]) : -1);
        const int own = (bits <= 0x7f800000 || bits == 0x80000000) << (lane() ^ 7);
        const int both_bytes = sum(sub_group(), own);
        if (lane() % 8 == 0 && i < s.end) a.out[i / 8] = both_bytes >> lane();
    }
}

KERNEL(unpackbits, cdiv(count, BLOCK)) {
    const Span s(a.count);
    FOR_ITEMS(i, s.begin, s.end) a.out[i] = a.source[i / 8] >> (7 - i % 8) & 1 ? 1.f : -1.f;
}
