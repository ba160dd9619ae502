/* Describes many tensors at once, through torch's stable C interface.
 *
 * An optimizer must notice when a tensor has moved or changed shape. Their headers are scattered
 * and cold, so asking from Python costs as much as the step itself when the tensors are small. */
#include "ds_cpu.h"

/* A tensor's handle is the address of a pointer to its header. Each function returns 0 or fails. */
typedef int32_t ds_query(const void *const *handle, void *answer);
typedef const char *ds_list_item(const void *list, int64_t index); /* Python's PyList_GetItem */

DS_STRUCT(ds_headers_args,
    ds_query *get_data_ptr, *get_dtype, *get_device_type, *get_device_index;
    ds_query *get_dim, *get_sizes, *get_strides;
    ds_list_item *list_item;
    const void *const *types;           /* that each item must have */
    int64_t type_offset, handle_offset; /* within a Python object */
    int64_t count;
    int64_t *facts;
    int64_t capacity;
);

/* Null unless the item has the type of the tensor that stood there before. */
static const void *const *handle_of(const ds_headers_args *a, const void *list, int64_t t) {
    const char *item = a->list_item(list, t);
    if (*(const void *const *)(item + a->type_offset) != a->types[t]) return NULL;
    return (const void *const *)(item + a->handle_offset);
}

/* Fills `facts`, and returns how many there are, or -1 if they do not fit or torch fails. */
DS_EXPORT int64_t ds_describe_tensors(const ds_headers_args *a, const void *list) {
    enum { AHEAD = 8, LINES = 3, FIXED = 5 };
    int64_t used = 0;
    for (int64_t t = 0; t < a->count; t++) {
        const void *const *later = handle_of(a, list, ds_min(t + AHEAD, a->count - 1));
        for (int line = 0; line < LINES && later; line++)
            __builtin_prefetch((const char *)*later + 64 * line);
        const void *const *handle = handle_of(a, list, t);
        if (!handle) return -1;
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

/* Fills `facts` with the addresses of a list's items, which the caller knows to be tensors. */
DS_EXPORT int64_t ds_tensor_addresses(const ds_headers_args *a, const void *list) {
    for (int64_t t = 0; t < a->count; t++)
        if (a->get_data_ptr((const void *)(a->list_item(list, t) + a->handle_offset), a->facts + t))
            return -1;
    return a->count;
}
