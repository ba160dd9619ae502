/* Describes many tensors at once, through torch's stable C interface.
 *
 * An optimizer must notice when a tensor has moved or changed shape. Their headers are scattered
 * and cold, so asking from Python costs as much as the step itself when the tensors are small. */
#include "ds_cpu.h"

/* A tensor's handle is the address of a pointer to its header. Each function returns 0 or fails. */
typedef int32_t ds_query(const void *const *handle, void *answer);

DS_STRUCT(ds_headers_args,
    ds_query *get_data_ptr, *get_dtype, *get_device_type, *get_device_index;
    ds_query *get_dim, *get_sizes, *get_strides;
    const void *const *headers;
    int64_t count;
    int64_t *facts;
    int64_t capacity;
);

/* Fills `facts`, and returns how many there are, or -1 if they do not fit or torch fails. */
DS_EXPORT int64_t ds_describe_tensors(const ds_headers_args *a) {
    enum { AHEAD = 8, LINES = 3, FIXED = 5 };
    int64_t used = 0;
    for (int64_t t = 0; t < a->count; t++) {
        for (int line = 0; line < LINES && t + AHEAD < a->count; line++)
            __builtin_prefetch((const char *)a->headers[t + AHEAD] + 64 * line);
        const void *const *handle = a->headers + t;
        int64_t address, dim, *sizes, *strides;
        int32_t dtype, device_type, device_index;
        if (a->get_data_ptr(handle, &address) || a->get_dtype(handle, &dtype) ||
            a->get_device_type(handle, &device_type) || a->get_device_index(handle, &device_index) ||
            a->get_dim(handle, &dim) || a->get_sizes(handle, &sizes) ||
            a->get_strides(handle, &strides) || used + FIXED + 2 * dim > a->capacity)
            return -1;
        int64_t fixed[FIXED] = {address, dtype, device_type, device_index, dim};
        for (int k = 0; k < FIXED; k++) a->facts[used++] = fixed[k];
        for (int64_t k = 0; k < dim; k++) a->facts[used++] = sizes[k], a->facts[used++] = strides[k];
    }
    return used;
}
