/* Threads, borrowed from the OpenMP runtime that torch has loaded. Linking our own copy would
 * start a second pool that fights torch's for the cores. */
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

void ds_parallel(ds_work *work, const void *context, int64_t count, int64_t threads) {
    if (threads < 2 || count < 2 || !run_team) {
        work(context, 0, count);
        return;
    }
    /* Always the whole team: libgomp ends and restarts threads whenever the size changes. */
    team_job job = {work, context, count, float_mode()};
    run_team(run_share, &job, threads, 0);
}
