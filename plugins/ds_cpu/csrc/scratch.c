/* Each calling thread's scratch memory. It only grows, and is freed when the thread ends. */
#include <pthread.h>
#include <stdlib.h>

#include "ds_cpu.h"

static pthread_key_t owner;
static _Thread_local int64_t size, shortfall;

static __attribute__((constructor)) void make_owner(void) { pthread_key_create(&owner, free); }

void *ds_scratch(int64_t bytes) {
    void *memory = pthread_getspecific(owner);
    if (memory && bytes <= size) return memory;
    free(memory);
    size = ds_round_up(bytes + 1, 4096);
    pthread_setspecific(owner, memory = aligned_alloc(4096, size));
    if (!memory) shortfall = size;
    return memory;
}

int64_t ds_take_shortfall(void) {
    int64_t bytes = shortfall;
    shortfall = 0;
    return bytes;
}
