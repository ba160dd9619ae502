/* What each kind of collective puts into a slot, and takes from the peers' slots, in one step.
 * Offsets and lengths are in bytes. */
#pragma once

#include <string.h>

#include "shm.h"

/* Up to here, the extra reading of a one-step all-reduce costs less than a second step. */
enum { ONE_STEP_BYTES = 8192, ONE_STEP_BYTES_FOR_TWO = 32768 };

static int kind_of(const ds_call *c) { return c->terms.code & 0xff; }
static int dtype_of(const ds_call *c) { return c->terms.code >> 8 & 0xff; }
static int op_of(const ds_call *c) { return c->terms.code >> 16 & 0xff; }
static int64_t root_of(const ds_call *c) { return c->terms.code >> 32; }

static int sends_pieces(const ds_call *c) {
    return kind_of(c) == DS_REDUCE_SCATTER || kind_of(c) == DS_SCATTER || kind_of(c) == DS_ALL_TO_ALL;
}
static int receives_pieces(const ds_call *c) {
    return kind_of(c) == DS_ALL_GATHER || kind_of(c) == DS_GATHER || kind_of(c) == DS_ALL_TO_ALL;
}

/* An all-reduce in which each rank reduces one part, and all then gather the parts. */
static int is_split(const ds_call *c) {
    int64_t size = c->group->size, limit = size == 2 ? ONE_STEP_BYTES_FOR_TWO : ONE_STEP_BYTES;
    return kind_of(c) == DS_ALL_REDUCE && c->terms.count > limit && size > 1;
}

static ds_span sent_to(const ds_call *c, int64_t rank) {
    if (c->sends) return c->sends[rank];
    if (kind_of(c) == DS_ALL_REDUCE) return (ds_span){c->target, c->terms.count};
    if (!c->source) return (ds_span){0};
    return (ds_span){c->source + (sends_pieces(c) ? rank * c->terms.count : 0), c->terms.count};
}

static ds_span received_from(const ds_call *c, int64_t rank) {
    if (c->receives) return c->receives[rank];
    int from_root = kind_of(c) == DS_BROADCAST || kind_of(c) == DS_SCATTER;
    if (!c->target || (from_root && rank != root_of(c))) return (ds_span){0};
    if (kind_of(c) == DS_REDUCE_SCATTER) return (ds_span){c->target, sent_to(c, c->group->rank).length};
    return (ds_span){c->target + (receives_pieces(c) ? rank * c->terms.count : 0), c->terms.count};
}

/* Slots. One that holds something different for each peer is divided into rooms. */

static char *slot(const ds_shm *g, int64_t writer) {
    int64_t turn = atomic_load_explicit(&g->step, memory_order_relaxed) & 1;
    if (g->size == 2) return g->segments[writer ^ turn] + DS_HEADER_BYTES;
    return g->segments[writer] + DS_HEADER_BYTES + turn * g->slot_bytes;
}

static int64_t room_bytes(const ds_shm *g) { return g->slot_bytes / ds_max(g->size - 1, 1) / 64 * 64; }

static char *room(const ds_shm *g, int64_t writer, int64_t reader) {
    return slot(g, writer) + (reader - (reader > writer)) * room_bytes(g);
}

/* How far a step gets through each piece. */
static int64_t stride(const ds_call *c) {
    if (is_split(c)) return room_bytes(c->group) * c->group->size;
    return sends_pieces(c) ? room_bytes(c->group) : c->group->slot_bytes;
}

static ds_span in_this_step(const ds_call *c, ds_span whole) {
    int64_t done = c->group->done;
    if (whole.length <= done) return (ds_span){0};
    return (ds_span){whole.at + done, ds_min(stride(c), whole.length - done)};
}

/* What `rank` reduces of a split all-reduce in this step. */
static ds_span part(const ds_call *c, int64_t rank) {
    ds_span whole = in_this_step(c, (ds_span){c->target, c->terms.count});
    int64_t size = c->group->size, each = (whole.length + 64 * size - 1) / (64 * size) * 64;
    int64_t begin = ds_min(rank * each, whole.length);
    return (ds_span){whole.at + begin, ds_min(each, whole.length - begin)};
}

static void copy(char *to, const char *from, int64_t length) {
    if (length && to != from) memcpy(to, from, length);
}

static void fill_slot(const ds_call *c) {
    const ds_shm *g = c->group;
    if (g->gathering) {
        ds_span reduced = part(c, g->rank);
        copy(slot(g, g->rank), reduced.at, reduced.length);
    } else if (is_split(c) || sends_pieces(c)) {
        for (int64_t rank = 0; rank < g->size; rank++) {
            ds_span theirs = is_split(c) ? part(c, rank) : in_this_step(c, sent_to(c, rank));
            if (rank != g->rank) copy(room(g, g->rank, rank), theirs.at, theirs.length);
        }
    } else {
        ds_span ours = in_this_step(c, sent_to(c, g->rank));
        int only_for_us = (kind_of(c) == DS_REDUCE || kind_of(c) == DS_GATHER) && root_of(c) == g->rank;
        if (!only_for_us && g->size > 1) copy(slot(g, g->rank), ours.at, ours.length);
    }
}

/* Where this step's data from `rank` lies. Our own never goes through a slot. */
static const char *arrived_from(const ds_call *c, int64_t rank) {
    const ds_shm *g = c->group;
    if (rank == g->rank) return (is_split(c) ? part(c, rank) : in_this_step(c, sent_to(c, rank))).at;
    return sends_pieces(c) || (is_split(c) && !g->gathering) ? room(g, rank, g->rank) : slot(g, rank);
}

static void reduce_slots(const ds_call *c) {
    const ds_shm *g = c->group;
    ds_span out = is_split(c) ? part(c, g->rank) : in_this_step(c, received_from(c, g->rank));
    if (!out.length) return;
    const void *sources[g->size]; /* in rank order on every rank, so all get the same bits */
    for (int64_t rank = 0; rank < g->size; rank++) sources[rank] = arrived_from(c, rank);
    g->reduce(out.at, sources, g->size, dtype_of(c), op_of(c),
                       out.length / ds_element_size(dtype_of(c)));
}

static void read_slots(const ds_call *c) {
    const ds_shm *g = c->group;
    if (kind_of(c) <= DS_REDUCE_SCATTER && !g->gathering) {
        reduce_slots(c);
        return;
    }
    for (int64_t rank = 0; rank < g->size; rank++) {
        ds_span to = g->gathering ? part(c, rank) : in_this_step(c, received_from(c, rank));
        copy(to.at, arrived_from(c, rank), to.length);
    }
}

/* A piece may be replaced in place by the one that it is traded for. No other overlap is safe. */
static int overlaps(const ds_call *c) {
    const ds_shm *g = c->group;
    int many_out = sends_pieces(c), many_in = receives_pieces(c);
    if (!many_out && !many_in) return 0;
    for (int64_t to = many_out ? 0 : g->rank; to < (many_out ? g->size : g->rank + 1); to++)
        for (int64_t from = many_in ? 0 : g->rank; from < (many_in ? g->size : g->rank + 1); from++) {
            ds_span out = sent_to(c, to);
            ds_span in = received_from(c, kind_of(c) == DS_SCATTER ? root_of(c) : from);
            if (!out.length || !in.length || (to == from && out.at == in.at)) continue;
            if (out.at < in.at + in.length && in.at < out.at + out.length) return 1;
        }
    return 0;
}
