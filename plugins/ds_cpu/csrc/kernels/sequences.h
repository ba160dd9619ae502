/* The sequences in a flat list of tokens, and the slots of their states. */
#pragma once

#include "operands.h"

typedef struct {
    int64_t start, end;
} token_range;

/* Whatever `starts` holds, no token outside the tensors is touched. */
DS_INLINE token_range tokens_of(const int32_t *starts, int64_t sequence, int64_t tokens) {
    const int64_t start = ds_max(0, starts[sequence]);
    return (token_range){start, ds_max(start, ds_min(tokens, starts[sequence + 1]))};
}

/* Null if there is no such slot. */
DS_INLINE float *state_in(float *states, int64_t slot, int64_t slots, int64_t size) {
    return slot >= 0 && slot < slots ? states + slot * size : NULL;
}
