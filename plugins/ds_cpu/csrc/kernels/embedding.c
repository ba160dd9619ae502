/* Rows of an int8 matrix, as floats. */
#include "quantized.h"

DS_STRUCT(ds_embedding_args,
    const int64_t *ids;
    const uint8_t *codes;
    const uint16_t *scales;
    char *out;
    int64_t dtype, rows, panels, inputs;
);

static void look_up(const ds_embedding_args *a, int64_t id, char *out) {
    const int64_t groups = groups_in(a->inputs);
    for (int64_t group = 0; group < groups; group++) {
        const int64_t block = id / PANEL_ROWS * groups + group;
        const uint8_t *codes = a->codes + block * 8 * LINE + id % PANEL_ROWS * 4;
        const vec scale = scale_of(8, (uvec){0} + a->scales[block * PANEL_ROWS + id % PANEL_ROWS]);
        float whole[GROUP];
        vec x[GROUP / LANES];
        for (int k = 0; k < GROUP; k++) whole[k] = codes[k / 4 * LINE + k % 4] - 128;
        memcpy(x, whole, sizeof x);
        rotate_group(x);
        EACH_VECTOR(ds_min(GROUP, a->inputs - group * GROUP),
                    store(out, a->dtype, group * GROUP + at, count, x[at / LANES] * scale));
    }
}

static void look_up_rows(const void *args, int64_t row, int64_t end) {
    const ds_embedding_args *a = args;
    for (; row < end; row++) {
        char *out = a->out + row * a->inputs * ds_element_size(a->dtype);
        if ((uint64_t)a->ids[row] < (uint64_t)a->panels * PANEL_ROWS) look_up(a, a->ids[row], out);
        else fill_with_nan(out, a->dtype, a->inputs);
    }
}

DS_ENTRY(embedding, ds_embedding_args) {
    ds_each_row(look_up_rows, args, args->rows, args->inputs, threads);
}
