/* Collectives between the ranks of one host. _shm/mailbox.py has the same enumerations.
 *
 * All ranks move through numbered steps together. In each, a rank fills a slot, posts a notice,
 * waits for everyone's notice, and reads their slots. Posting releases and seeing a post acquires,
 * which is all that weakly ordered processors need.
 *
 * Two ranks have one slot each, and swap them after every step. A rank then writes into the cache
 * lines that it has just read, which is several times as fast when the cores share no cache.
 *
 * More ranks have two slots each, and fill slot s % 2 in step s. A rank next writes that slot in
 * step s + 2, after all have posted s + 1, and so after all have finished reading. */
#pragma once

#include <stdatomic.h>

#include "ds_cpu.h"

enum {
    DS_ALL_REDUCE, DS_REDUCE, DS_REDUCE_SCATTER,
    DS_ALL_GATHER, DS_GATHER, DS_BROADCAST, DS_SCATTER, DS_ALL_TO_ALL,
    DS_BARRIER, /* this kind, and any after it, moves no data */
};
enum {
    DS_DONE, DS_WAITING, DS_MISMATCH,
    /* With these, the call has not started: */
    DS_BUSY,    /* another is in progress */
    DS_OVERLAP, /* it would overwrite data that it has yet to send */
    DS_CLOSED,
};
enum { DS_HEADER_BYTES = 4096 };

/* What ranks must agree on. The code has the kind in byte 0, the dtype in 1, the op in 2, and the
 * root from byte 4. The count is in bytes: of the longest piece that one rank gives another. The
 * digest stands for any further sizes. In an all-to-all each rank has a count of its own. */
DS_STRUCT(ds_terms, int64_t code, count, digest;);

typedef struct {
    _Alignas(128) _Atomic uint32_t step; /* the last step posted through this notice */
    ds_terms terms;
    uint64_t balance; /* adds up to zero over the ranks, if each expects what the others send */
} ds_notice;

typedef struct {
    ds_notice notices[2];
    _Alignas(128) _Atomic uint32_t sleepers;
} ds_header;

typedef struct {
    char *at;
    int64_t length;
} ds_span;

typedef struct ds_shm ds_shm;

/* One collective. It must stay in place until it has ended, or its group is closed. */
DS_STRUCT(ds_call,
    ds_shm *group;
    char *source, *target; /* null on a rank that has none; an all-reduce has only a target */
    /* Where a side has a piece for each rank: these, or if null, equal pieces end to end. */
    const ds_span *sends, *receives;
    ds_terms terms;
    _Atomic int64_t status;
    int64_t peer; /* after a mismatch: who disagrees (-1 if the balance is off), and how */
    ds_terms theirs;
    int64_t patience_ns; /* how long ds_shm_start may wait for a late peer */
);

DS_STRUCT(ds_shm,
    ds_reduce *reduce;
    char *const *segments;
    int64_t rank, size, slot_bytes;
    int64_t spin_ns, yield_ns; /* how long to spin, then to yield, before giving up or sleeping */
    _Atomic int64_t step;      /* the step in progress; the first is 1 */
    _Atomic int64_t closed, locked;
    /* The call in progress, kept here so that waiting can return to Python and resume. */
    ds_call *active;
    int64_t total, done, gathering, posted;
);

/* Returns DS_WAITING when a peer is later than the call's patience. */
int ds_shm_start(ds_call *);
/* Goes on with the call in progress, sleeping up to `sleep_ns` for a late peer. Any thread may.
 * Returns the status of `awaited`; or if that is null, DS_DONE once no call is in progress. */
int ds_shm_resume(ds_shm *, ds_call *awaited, int64_t sleep_ns);
/* When this returns, no thread touches the segments or any call's memory again. */
void ds_shm_close(ds_shm *);
