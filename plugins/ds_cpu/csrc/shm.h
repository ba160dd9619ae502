/* Collectives between the ranks of one host. _shm/mailbox.py mirrors these definitions.
 *
 * Every rank owns a segment with two slots, and all move through numbered steps together. In step
 * s a rank fills its slot s % 2, posts a notice, waits for everyone's notice, and reads their
 * slots. It next writes that slot in step s + 2, after all have posted s + 1, and so after all
 * have finished reading. Posting releases and seeing a post acquires, which is all that weakly
 * ordered processors need. */
#pragma once

#include <stdatomic.h>

#include "ds_cpu.h"

enum { DS_AGREE, DS_ALL_REDUCE, DS_REDUCE_SCATTER, DS_ALL_GATHER, DS_BROADCAST };
enum { DS_DONE, DS_WAITING, DS_MISMATCH, DS_UNFINISHED };
enum { DS_HEADER_BYTES = 4096 };

/* A call's code has the kind in byte 0, the dtype in 1, the op in 2, and the root from byte 4.
 * Ranks must agree on all of it and on the count: elements to reduce, or else bytes to move. */
typedef struct {
    _Alignas(128) _Atomic uint32_t step; /* the last step posted through this slot */
    int64_t code, count;
} ds_notice;

typedef struct {
    ds_notice notices[2];
    _Alignas(128) _Atomic uint32_t sleepers;
} ds_header;

typedef struct {
    const ds_kernels *kernels;
    char *const *segments;
    int64_t rank, size, slot_bytes;
    int64_t spin_ns, yield_ns; /* how long to spin, then to yield, before giving up or sleeping */
    int64_t step;              /* the step in progress; the first is 1 */
    int64_t peer, peer_code, peer_count; /* who is late, or who disagrees and how */
    /* The call in progress, kept here so that waiting can return to Python and resume. */
    int64_t active, code, count, done, gathering, posted;
    const char *source;
    char *target;
} ds_shm;

/* Never sleeps: returns DS_WAITING when a peer is late. */
int ds_shm_start(ds_shm *, int64_t code, int64_t count, const void *source, void *target);
/* Goes on with a waiting call, sleeping up to `sleep_ns` at a time for a late peer. */
int ds_shm_resume(ds_shm *, int64_t sleep_ns);
