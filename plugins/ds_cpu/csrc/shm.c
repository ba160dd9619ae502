/* The steps of a collective: posting, waiting and checking that the ranks agree. */
#include "shm.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "shm_data.h"

static int64_t step_of(const ds_shm *g) { return atomic_load_explicit(&g->step, memory_order_relaxed); }
static ds_header *header(const ds_shm *g, int64_t rank) { return (ds_header *)g->segments[rank]; }
static ds_notice *notice(const ds_shm *g, int64_t rank) {
    return &header(g, rank)->notices[step_of(g) & 1];
}

/* Waking takes long enough to send the peer to sleep in turn. So only a call's first wait is short,
 * since that one may be holding up an asynchronous caller. */
enum { LONGER = 4 };
enum { LOOK_NS = 50000000 }; /* between looks at whether the group has been closed */

/* Posting and waiting */

static void post(ds_shm *g) {
    ds_notice *mine = notice(g, g->rank);
    /* Sequentially consistent, as in doze(): either we see the sleeper or it sees the post. */
    atomic_store(&mine->step, (uint32_t)step_of(g));
    if (atomic_load(&header(g, g->rank)->sleepers))
        syscall(SYS_futex, &mine->step, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static int has_posted(const ds_shm *g, int64_t rank) {
    return atomic_load_explicit(&notice(g, rank)->step, memory_order_acquire) == (uint32_t)step_of(g);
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
    if (seen != (uint32_t)step_of(g))
        syscall(SYS_futex, &notice(g, rank)->step, FUTEX_WAIT, seen, &limit, NULL, 0);
    atomic_fetch_sub(&header(g, rank)->sleepers, 1);
}

static int spin(const ds_shm *g, int64_t rank, int64_t spin_ns) {
    if (has_posted(g, rank)) return 1;
    for (int64_t start = now_ns(), waited = 0; waited < spin_ns + g->yield_ns;
         waited = now_ns() - start) {
        if (waited >= spin_ns) sched_yield();
        for (int i = 0; i < 16; i++) {
            if (has_posted(g, rank)) return 1;
            relax();
        }
    }
    return 0;
}

/* Agreeing, in a call's first step */

static int is_first_step(const ds_shm *g) { return !g->done && !g->gathering; }

static uint64_t scramble(uint64_t x) {
    for (int round = 0; round < 2; round++) x = (x ^ x >> 32) * 0x9e3779b97f4a7c15;
    return x ^ x >> 32;
}

static uint64_t transfer(int64_t from, int64_t to, int64_t length) {
    return scramble(scramble(from << 32 | to) + length);
}

static void state_terms(const ds_call *c) {
    const ds_shm *g = c->group;
    uint64_t balance = 0;
    for (int64_t rank = 0; kind_of(c) == DS_ALL_TO_ALL && rank < g->size; rank++)
        balance += transfer(g->rank, rank, sent_to(c, rank).length) -
                   transfer(rank, g->rank, received_from(c, rank).length);
    notice(g, g->rank)->terms = c->terms;
    notice(g, g->rank)->balance = balance;
}

/* If any two ranks differ, every rank differs from someone, so all stop at this same step. */
static int agree(ds_call *c) {
    ds_shm *g = c->group;
    uint64_t balance = 0;
    for (c->peer = 0; c->peer < g->size; c->peer++) {
        c->theirs = notice(g, c->peer)->terms;
        balance += notice(g, c->peer)->balance;
        if (c->theirs.code != c->terms.code || c->theirs.digest != c->terms.digest) return 0;
        if (kind_of(c) == DS_ALL_TO_ALL) g->total = ds_max(g->total, c->theirs.count);
        else if (c->theirs.count != c->terms.count) return 0;
    }
    c->peer = -1;
    return !balance;
}

/* Running */

static int end(ds_call *c, int status) {
    c->group->active = NULL;
    /* Last of all, because the call's owner may be another thread, which then frees it. */
    atomic_store_explicit(&c->status, status, memory_order_release);
    return status;
}

static int advance(ds_call *c, int64_t sleep_ns) {
    ds_shm *g = c->group;
    do {
        if (!g->posted) {
            if (g->total) fill_slot(c);
            if (is_first_step(g)) state_terms(c);
            post(g);
            g->posted = 1;
        }
        for (int64_t rank = 0; rank < g->size; rank++) {
            if (spin(g, rank, g->spin_ns * (sleep_ns || !is_first_step(g) ? LONGER : 1))) continue;
            if (sleep_ns) doze(g, rank, sleep_ns);
            /* After the long wait for a call to begin, Python checks that its memory is still there. */
            if (is_first_step(g) || !has_posted(g, rank)) return DS_WAITING;
        }
        int agreed = !is_first_step(g) || agree(c);
        if (agreed && g->total) read_slots(c);
        g->posted = 0;
        atomic_store_explicit(&g->step, step_of(g) + 1, memory_order_relaxed);
        if (!agreed) return end(c, DS_MISMATCH);
        g->gathering = !g->gathering && is_split(c);
        if (!g->gathering) g->done += stride(c);
    } while (g->done < g->total);
    return end(c, DS_DONE);
}

/* The lock is held only inside this file, so never while Python code runs. */
static int try_lock(ds_shm *g) { return !atomic_exchange(&g->locked, 1); }
static void unlock(ds_shm *g) { atomic_store_explicit(&g->locked, 0, memory_order_release); }
static void nap(void) { nanosleep(&(struct timespec){0, 200000}, NULL); }

static int begin(ds_call *c) {
    ds_shm *g = c->group;
    if (g->closed) return DS_CLOSED;
    if (g->active) return DS_BUSY;
    if (overlaps(c)) return DS_OVERLAP;
    atomic_store_explicit(&c->status, DS_WAITING, memory_order_relaxed);
    g->active = c;
    g->total = kind_of(c) < DS_BARRIER ? c->terms.count : 0;
    g->done = g->gathering = 0;
    int status = advance(c, 0);
    if (status != DS_WAITING || !c->patience_ns) return status;
    int64_t deadline = now_ns() + c->patience_ns, left = c->patience_ns;
    for (; status == DS_WAITING && left > 0 && !g->closed; left = deadline - now_ns())
        status = advance(c, ds_min(left, LOOK_NS));
    return status;
}

DS_EXPORT int ds_shm_start(ds_call *c) {
    ds_shm *g = c->group;
    if (!try_lock(g)) return DS_BUSY;
    int status = begin(c);
    unlock(g);
    return status;
}

DS_EXPORT int ds_shm_resume(ds_shm *g, ds_call *awaited, int64_t sleep_ns) {
    int idle = 0;
    if (awaited && awaited->status != DS_WAITING) return awaited->status;
    if (g->closed) return DS_CLOSED;
    if (try_lock(g)) {
        if (!g->closed && g->active && (!awaited || awaited == g->active)) advance(g->active, sleep_ns);
        idle = !g->active;
        unlock(g);
    } else {
        nap();
    }
    return awaited ? awaited->status : idle ? DS_DONE : DS_WAITING;
}

DS_EXPORT void ds_shm_close(ds_shm *g) {
    g->closed = 1;
    while (!try_lock(g)) nap();
    unlock(g);
}
