#include "shm.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Up to here, the extra reading of a one-step all-reduce costs less than a second step. */
enum { ONE_STEP_BYTES = 8192 };

static int kind_of(const ds_shm *g) { return g->code & 0xff; }
static int dtype_of(const ds_shm *g) { return g->code >> 8 & 0xff; }
static int op_of(const ds_shm *g) { return g->code >> 16 & 0xff; }
static int64_t root_of(const ds_shm *g) { return g->code >> 32; }

static ds_header *header(const ds_shm *g, int64_t rank) { return (ds_header *)g->segments[rank]; }
static ds_notice *notice(const ds_shm *g, int64_t rank) {
    return &header(g, rank)->notices[g->step & 1];
}
static char *slot(const ds_shm *g, int64_t rank) {
    return g->segments[rank] + DS_HEADER_BYTES + (g->step & 1) * g->slot_bytes;
}

/* Posting and waiting */

static void post(ds_shm *g) {
    ds_notice *mine = notice(g, g->rank);
    mine->code = g->code;
    mine->count = g->count;
    /* Sequentially consistent, as in doze(): either we see the sleeper or it sees the post. */
    atomic_store(&mine->step, (uint32_t)g->step);
    if (atomic_load(&header(g, g->rank)->sleepers))
        syscall(SYS_futex, &mine->step, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static int has_posted(const ds_shm *g, int64_t rank) {
    return atomic_load_explicit(&notice(g, rank)->step, memory_order_acquire) == (uint32_t)g->step;
}

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void doze(const ds_shm *g, int64_t rank, int64_t sleep_ns) {
    struct timespec limit = {sleep_ns / 1000000000, sleep_ns % 1000000000};
    atomic_fetch_add(&header(g, rank)->sleepers, 1);
    uint32_t seen = atomic_load(&notice(g, rank)->step);
    if (seen != (uint32_t)g->step)
        syscall(SYS_futex, &notice(g, rank)->step, FUTEX_WAIT, seen, &limit, NULL, 0);
    atomic_fetch_sub(&header(g, rank)->sleepers, 1);
}

static int await(const ds_shm *g, int64_t rank, int64_t sleep_ns) {
    if (has_posted(g, rank)) return 1;
    for (int64_t start = now_ns(), waited = 0; waited < g->spin_ns + g->yield_ns;
         waited = now_ns() - start) {
        if (waited >= g->spin_ns) sched_yield();
        for (int i = 0; i < 16; i++) {
            if (has_posted(g, rank)) return 1;
            relax();
        }
    }
    if (sleep_ns) doze(g, rank, sleep_ns);
    return has_posted(g, rank);
}

/* Moving data. Offsets and lengths are in bytes. */

typedef struct {
    int64_t at, length;
} span;

static int64_t total_bytes(const ds_shm *g) {
    if (kind_of(g) == DS_AGREE) return 0;
    return kind_of(g) <= DS_REDUCE_SCATTER ? g->count * ds_width(dtype_of(g)) : g->count;
}

/* Whether each rank reduces only its own part: a reduce-scatter, or an all-reduce made of one. */
static int is_split(const ds_shm *g) {
    return kind_of(g) == DS_REDUCE_SCATTER ||
           (kind_of(g) == DS_ALL_REDUCE && g->size > 2 && total_bytes(g) > ONE_STEP_BYTES);
}

static int64_t room_per_rank(const ds_shm *g) { return g->slot_bytes / g->size / 64 * 64; }

static span chunk(const ds_shm *g) {
    int64_t room = g->slot_bytes;
    if (is_split(g)) room = room_per_rank(g) * (kind_of(g) == DS_ALL_REDUCE ? g->size : 1);
    return (span){g->done, ds_min(room, total_bytes(g) - g->done)};
}

/* The part of the source that `rank` reduces in this step. */
static span part(const ds_shm *g, int64_t rank) {
    span whole = chunk(g);
    if (!is_split(g)) return whole;
    if (kind_of(g) == DS_REDUCE_SCATTER) return (span){rank * total_bytes(g) + whole.at, whole.length};
    int64_t each = (whole.length + 64 * g->size - 1) / (64 * g->size) * 64;
    int64_t begin = ds_min(rank * each, whole.length);
    return (span){whole.at + begin, ds_min(each, whole.length - begin)};
}

static void fill_slot(const ds_shm *g) {
    char *mine = slot(g, g->rank);
    if (g->gathering) {
        span reduced = part(g, g->rank);
        memcpy(mine, g->target + reduced.at, reduced.length);
    } else if (is_split(g)) {
        for (int64_t rank = 0; rank < g->size; rank++) {
            span theirs = part(g, rank);
            if (rank != g->rank)
                memcpy(mine + rank * room_per_rank(g), g->source + theirs.at, theirs.length);
        }
    } else if (kind_of(g) != DS_BROADCAST || root_of(g) == g->rank) {
        memcpy(mine, g->source + g->done, chunk(g).length);
    }
}

static void reduce_slots(const ds_shm *g) {
    span mine = part(g, g->rank);
    int64_t offset = is_split(g) ? g->rank * room_per_rank(g) : 0;
    const void *sources[g->size]; /* in rank order on every rank, so all get the same bits */
    for (int64_t rank = 0; rank < g->size; rank++)
        sources[rank] = rank == g->rank ? g->source + mine.at : slot(g, rank) + offset;
    char *out = g->target + (kind_of(g) == DS_ALL_REDUCE ? mine.at : g->done);
    g->kernels->reduce(out, sources, g->size, dtype_of(g), op_of(g),
                       mine.length / ds_width(dtype_of(g)));
}

static void read_slots(const ds_shm *g) {
    span whole = chunk(g);
    if (g->gathering) {
        for (int64_t rank = 0; rank < g->size; rank++) {
            span theirs = part(g, rank);
            if (rank != g->rank) memcpy(g->target + theirs.at, slot(g, rank), theirs.length);
        }
    } else if (kind_of(g) == DS_ALL_GATHER) {
        for (int64_t rank = 0; rank < g->size; rank++) {
            char *to = g->target + rank * g->count + whole.at;
            const char *from = rank == g->rank ? g->source + whole.at : slot(g, rank);
            if (to != from) memcpy(to, from, whole.length);
        }
    } else if (kind_of(g) != DS_BROADCAST) {
        reduce_slots(g);
    } else if (root_of(g) != g->rank) {
        memcpy(g->target + whole.at, slot(g, root_of(g)), whole.length);
    }
}

static int disagrees(ds_shm *g) {
    for (g->peer = 0; g->peer < g->size; g->peer++) {
        g->peer_code = notice(g, g->peer)->code;
        g->peer_count = notice(g, g->peer)->count;
        if (g->peer_code != g->code || g->peer_count != g->count) return 1;
    }
    return 0;
}

DS_EXPORT int ds_shm_resume(ds_shm *g, int64_t sleep_ns) {
    int64_t total = total_bytes(g);
    do {
        if (!g->posted) {
            if (total) fill_slot(g);
            post(g);
            g->posted = 1;
        }
        for (g->peer = 0; g->peer < g->size; g->peer++)
            if (!await(g, g->peer, sleep_ns)) return DS_WAITING;
        /* If any two differ, every rank differs from someone, so all stop at this same step. */
        int mismatch = disagrees(g);
        if (total && !mismatch) read_slots(g);
        g->posted = 0;
        g->step++;
        if (mismatch) {
            g->active = 0;
            return DS_MISMATCH;
        }
        g->gathering = !g->gathering && kind_of(g) == DS_ALL_REDUCE && is_split(g);
        if (!g->gathering) g->done += chunk(g).length;
    } while (g->done < total);
    g->active = 0;
    return DS_DONE;
}

DS_EXPORT int ds_shm_start(ds_shm *g, int64_t code, int64_t count, const void *source,
                           void *target) {
    if (g->active) return DS_UNFINISHED;
    g->active = 1;
    g->code = code;
    g->count = count;
    g->done = g->gathering = 0;
    g->source = source;
    g->target = target;
    return ds_shm_resume(g, 0);
}

/* Takes {group, code, count, data}: one argument costs ctypes less than five. */
DS_EXPORT int ds_shm_start_in_place(const int64_t *call) {
    return ds_shm_start((ds_shm *)call[0], call[1], call[2], (void *)call[3], (void *)call[3]);
}
