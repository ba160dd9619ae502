/* Threads, borrowed from the OpenMP runtime that torch has loaded. Linking our own copy would
 * start a second pool that fights torch's for the cores. */
#include <sched.h>
#include <stdatomic.h>

#include "ds_cpu.h"

static void (*run_team)(void (*)(void *), void *, unsigned threads, unsigned flags);
static int (*team_size)(void);
static int (*team_index)(void);

DS_EXPORT void ds_use_openmp(void *gomp_parallel, void *get_num_threads, void *get_thread_num) {
    team_size = get_num_threads;
    team_index = get_thread_num;
    run_team = gomp_parallel;
}

/* torch.set_flush_denormal reaches only the calling thread. Workers take on its mode, or results
 * would depend on which thread did what. */
#if defined(__x86_64__)
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) { (void)mode; }
#endif

typedef struct {
    ds_work *work;
    const void *context;
    int64_t count;
    uint64_t mode;
} team_job;

static void run_share(void *data) {
    const team_job *job = data;
    int64_t size = team_size(), index = team_index();
    uint64_t own_mode = float_mode();
    set_float_mode(job->mode);
    job->work(job->context, job->count * index / size, job->count * (index + 1) / size);
    set_float_mode(own_mode);
}

/* A chain of calls shares one parallel region, since a token has hundreds of short calls. The first
 * thread makes them. The others wait here for shares, and whoever is free claims one. */
typedef int64_t entry_point(const void *args, int64_t threads);
typedef struct {
    entry_point *entry;
    const void *args;
} chain_link;

typedef struct {
    const chain_link *links;
    int64_t count, threads, shortfall;
    team_job job;
    _Alignas(64) _Atomic int64_t unclaimed; /* shares, or -1 once the chain has ended */
    _Alignas(64) _Atomic int64_t unfinished;
} chain;

static _Thread_local chain *led_chain;

/* After a while it gives up the core, in case the thread that it waits for needs it. */
static void wait_a_little(int64_t *spins) {
    if (++*spins > 2000) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int claim_a_share(chain *c) {
    int64_t share = atomic_load(&c->unclaimed);
    if (share <= 0 || !atomic_compare_exchange_strong(&c->unclaimed, &share, share - 1)) return 0;
    int64_t count = c->job.count;
    c->job.work(c->job.context, count * share / c->threads, count * (share + 1) / c->threads);
    atomic_fetch_sub(&c->unfinished, 1);
    return 1;
}

static void share_out(chain *c, ds_work *work, const void *context, int64_t count) {
    c->job.work = work, c->job.context = context, c->job.count = count;
    atomic_store_explicit(&c->unfinished, c->threads - 1, memory_order_relaxed);
    atomic_store_explicit(&c->unclaimed, c->threads - 1, memory_order_release);
    work(context, 0, count / c->threads);
    for (int64_t spins = 0; atomic_load(&c->unfinished);)
        if (!claim_a_share(c)) wait_a_little(&spins);
}

static void make_calls(chain *c) {
    for (int64_t k = 0; k < c->count && !c->shortfall; k++)
        c->shortfall = c->links[k].entry(c->links[k].args, c->threads);
}

static void join_chain(void *data) {
    chain *c = data;
    if (team_index() == 0) {
        led_chain = c;
        make_calls(c);
        led_chain = NULL;
        atomic_store(&c->unclaimed, -1);
        return;
    }
    uint64_t own_mode = float_mode();
    set_float_mode(c->job.mode);
    for (int64_t spins = 0; atomic_load(&c->unclaimed) >= 0;)
        if (claim_a_share(c)) spins = 0;
        else wait_a_little(&spins);
    set_float_mode(own_mode);
}

DS_EXPORT int64_t ds_run_chain(const chain_link *links, int64_t count, int64_t threads) {
    chain c = {.links = links, .count = count, .threads = threads, .job.mode = float_mode()};
    if (threads < 2 || !run_team) make_calls(&c);
    else run_team(join_chain, &c, threads, 0);
    return c.shortfall;
}

void ds_parallel(ds_work *work, const void *context, int64_t count, int64_t threads) {
    if (threads < 2 || count < 2 || !run_team) {
        work(context, 0, count);
        return;
    }
    if (led_chain) {
        share_out(led_chain, work, context, count);
        return;
    }
    /* Always the whole team: libgomp ends and restarts threads whenever the size changes. */
    team_job job = {work, context, count, float_mode()};
    run_team(run_share, &job, threads, 0);
}
