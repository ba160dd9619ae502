/* Sharing out the elements of any number of tensors among threads.
 *
 * The tensors are laid end to end and cut into spans whose size depends on the total alone.
 * Threads take whole spans, so no result depends on how many threads there are. */
#pragma once

#include "../ds_cpu.h"

enum { MAX_SPANS = 2048, SPAN_UNIT = 16384 };

DS_STRUCT(ds_tensors,
    int64_t count;
    const int64_t *starts; /* count + 1 running totals of the elements */
);

DS_INLINE int64_t total_of(ds_tensors all) { return all.starts[all.count]; }

DS_INLINE int64_t span_size(ds_tensors all) {
    return (total_of(all) / ((int64_t)MAX_SPANS * SPAN_UNIT) + 1) * SPAN_UNIT;
}

DS_INLINE int64_t span_count(ds_tensors all) {
    return (total_of(all) + span_size(all) - 1) / span_size(all);
}

/* The elements of one tensor that lie in some spans. `left` are in the tensors after it. */
typedef struct {
    int64_t tensor, offset, count, left;
} piece;

DS_INLINE piece piece_at(ds_tensors all, int64_t tensor, int64_t offset, int64_t left) {
    int64_t count = left ? ds_min(left, all.starts[tensor + 1] - all.starts[tensor] - offset) : 0;
    return (piece){tensor, offset, count, left - count};
}

DS_INLINE piece first_piece(ds_tensors all, int64_t first_span, int64_t end_span) {
    int64_t at = first_span * span_size(all), end = ds_min(end_span * span_size(all), total_of(all));
    int64_t low = 0, high = all.count;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (all.starts[middle] <= at) low = middle;
        else high = middle;
    }
    return piece_at(all, low, at - all.starts[low], ds_max(end - at, 0));
}

#define EACH_PIECE(name, all, first_span, end_span)                   \
    for (piece name = first_piece(all, first_span, end_span); name.count; \
         name = piece_at(all, name.tensor + 1, 0, name.left))
