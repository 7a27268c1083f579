/* The GEMM driver, for float and block-quantized weights: cache blocking, threading and epilogue.
 *
 * A task multiplies at most MC rows by a few weight panels. It splits each panel into K blocks that
 * fit the L1 cache, and runs the microkernel for every row tile on one K block before the next. */
#pragma once

#include "gemm_pack.h"

#define MC 96
#define KC_WORDS 192 /* 32-bit words per column of an unpacked K block: 24 KiB if NR is 32 */
#define MAX_INT8_GROUP_COUNT (KC_WORDS * 4 / INT8_GROUP_SIZE) /* full K groups in a K block */
#define TILES_PER_PACK_TASK 4

_Static_assert(MC % MR_F32 == 0 && MC % MR_INT8 == 0, "MR_F32 and MR_INT8 must divide MC");

static __attribute__((noinline)) void
dispatch_int8_microkernel(AccumulatorRow *accumulators, size_t m, const Int8LhsGroup *lhs,
                          const KBlock *rhs, Prefetcher *prefetcher, WeightFormat format,
                          Int8Scheme scheme) {
#define CALL_WITH_SCHEME(m, format, scheme) \
    gemm_int8_microkernel(accumulators, m, lhs, *rhs, prefetcher, format, scheme)
#define CALL_WITH_FORMAT(m, format)                                                         \
    (IS_INT4_FORMAT(format) && scheme == PER_ROW  ? CALL_WITH_SCHEME(m, format, PER_ROW)    \
     : IS_CENTERED(format) || scheme == PER_BLOCK ? CALL_WITH_SCHEME(m, format, PER_BLOCK)  \
         : CALL_WITH_SCHEME(m, format, PER_BLOCK_WITH_ZERO_POINTS))
#define CALL(m)                                                                            \
    (format == WEIGHTS_INT4_UNPACKED          ? CALL_WITH_FORMAT(m, WEIGHTS_INT4_UNPACKED) \
     : format == WEIGHTS_INT4                 ? CALL_WITH_FORMAT(m, WEIGHTS_INT4)          \
     : !UNPACK_INT8 || format == WEIGHTS_INT8 ? CALL_WITH_FORMAT(m, WEIGHTS_INT8)          \
                                              : CALL_WITH_FORMAT(m, WEIGHTS_INT8_UNPACKED))
    SPECIALIZE(m, MR_INT8, CALL)
#undef CALL
#undef CALL_WITH_FORMAT
#undef CALL_WITH_SCHEME
}

#if WIDEN_INT8
static __attribute__((noinline)) void
dispatch_int16_microkernel(AccumulatorRow *accumulators, size_t m, const Int16LhsGroup *lhs,
                           const KBlock *rhs, Prefetcher *prefetcher) {
#define CALL(m) gemm_int16_microkernel(accumulators, m, lhs, *rhs, prefetcher)
    SPECIALIZE(m, MR_INT8, CALL)
#undef CALL
}
#endif

static __attribute__((noinline)) void
dispatch_f32_microkernel(AccumulatorRow *accumulators, size_t m, const F32LhsGroup *lhs,
                         const KBlock *rhs, Prefetcher *prefetcher) {
#define CALL(m) gemm_f32_microkernel(accumulators, m, lhs, *rhs, prefetcher)
    SPECIALIZE(m, MR_F32, CALL)
#undef CALL
}

/* Unpack `word_count` words per column to one weight per byte, once for all row tiles. Each row of
 * NR words becomes a row of its low nibbles and a row of its high nibbles, less `offset`. */
INLINE void unpack_int4(FloatVector *unpacked, const uint32_t *weights, size_t word_count,
                        uint8_t offset) {
    for (size_t word = 0; word < word_count; word++) {
        UNROLL for (size_t j = 0; j < NR_VECTORS; j++) {
            const UintVector packed = load_uints(weights + word * NR + j * LANES);
            unpacked[word * 2 * NR_VECTORS + j] =
                (FloatVector)((ByteVector)(packed & 0x0f0f0f0f) - offset);
            unpacked[word * 2 * NR_VECTORS + NR_VECTORS + j] =
                (FloatVector)((ByteVector)(packed >> 4 & 0x0f0f0f0f) - offset);
        }
    }
}

/* Summation by parts: the sum over groups of scale[g] * dot[g] equals the sum of
 * (scale[g] - scale[g + 1]) * (dot[0] + ... + dot[g]), with a scale of 0 after the last group. A
 * microkernel that takes these differences never has to reset its int32 sums. */
static void compute_scale_differences(AccumulatorRow *differences, const KBlock *rhs) {
    AccumulatorRow next = {0};
    for (size_t group = rhs->group_count; group--;) {
        const float *scales = rhs->scales + get_block_offset(rhs, group);
        UNROLL for (size_t j = 0; j < NR_VECTORS; j++) {
            const FloatVector scale = load_scales(scales + j * LANES, PER_ROW);
            differences[group][j] = scale - next[j];
            next[j] = scale;
        }
    }
}

/* Subtract INT8_WEIGHT_OFFSET, which is 128, from `word_count` words per column. */
static void unpack_int8(FloatVector *unpacked, const uint32_t *weights, size_t word_count) {
    for (size_t word = 0; word < word_count; word++, weights += NR, unpacked += NR_VECTORS)
        UNROLL for (size_t j = 0; j < NR_VECTORS; j++)
            unpacked[j] = (FloatVector)(load_uints(weights + j * LANES) ^ 0x80808080u);
}

/* `bits` must be a compile-time constant. */
INLINE void dequantize_k_block(FloatVector *dequantized, const KBlock *rhs, size_t bits) {
    const size_t values_per_word = 32 / bits;
    for (size_t group = 0; group < rhs->group_count; group++) {
        for (size_t j = 0; j < NR_VECTORS; j++) {
            const FloatVector scale =
                load_floats(rhs->scales + get_block_offset(rhs, group) + j * LANES);
            const IntVector zero_point = load_zero_points(rhs, group, j, bits);
            UNROLL for (size_t word = 0; word < F32_GROUP_SIZE / values_per_word; word++) {
                const size_t k = group * F32_GROUP_SIZE + word * values_per_word;
                UintVector packed = load_uints(rhs->weights + k / values_per_word * NR + j * LANES);
                UNROLL for (size_t i = 0; i < values_per_word; i++) {
                    IntVector quantized = (IntVector)(packed >> i * bits & ((1u << bits) - 1));
                    dequantized[(k + i) * NR_VECTORS + j] =
                        convert_to_floats(quantized - zero_point) * scale;
                }
            }
        }
    }
}

static __attribute__((noinline)) void dispatch_dequantize(FloatVector *dequantized, KBlock rhs,
                                                          size_t bits) {
    if (bits == 4)
        dequantize_k_block(dequantized, &rhs, 4);
    else
        dequantize_k_block(dequantized, &rhs, 8);
}

INLINE size_t get_outputs_per_panel(const GemmParams *params) {
    return params->gated ? NR / 2 : NR;
}

/* Add the residual to `x`, and store the lanes whose column is less than n. */
INLINE void store_output(const GemmParams *params, size_t row, size_t column, FloatVector x,
                         bool is_in_bounds) {
    if (!is_in_bounds && column >= params->n) return;
    const size_t offset = row * params->n + column;
    const size_t count = is_in_bounds ? LANES : params->n - column;
    if (params->residual) {
        const FloatVector residual = load_partial(params->residual + offset, count, 0);
        x += params->rounds_residual ? round_to_fp16(residual) : residual;
    }
    store_partial(params->output + offset, x, count);
}

/* Prefetch a tile's output and residual, so that the microkernel hides their latency. */
INLINE void prefetch_output(const GemmParams *params, size_t panel, size_t first_row,
                            size_t row_count) {
    const size_t column_count = get_outputs_per_panel(params);
    for (size_t row = 0; row < row_count; row++) {
        for (size_t column = 0; column < column_count; column += WORDS_PER_CACHE_LINE) {
            const size_t byte_offset =
                ((first_row + row) * params->n + panel * column_count + column) * sizeof(float);
            __builtin_prefetch((const void *)((uintptr_t)params->output + byte_offset), 1);
            if (params->residual)
                __builtin_prefetch((const void *)((uintptr_t)params->residual + byte_offset));
        }
    }
}

/* Apply the zero point and the scale of each row's activations to one tile. */
INLINE void dequantize_rows(const GemmParams *params, const RowQuantization *rows, size_t panel,
                            size_t row_count, AccumulatorRow *accumulators) {
    AccumulatorRow column_sums;
    UNROLL for (size_t j = 0; j < NR_VECTORS; j++)
        column_sums[j] = load_floats(params->column_sums + panel * NR + j * LANES);
    for (size_t row = 0; row < row_count; row++) {
        const FloatVector offset = broadcast_float(rows[row].offset);
        const float scale = rows[row].scale;
        UNROLL for (size_t j = 0; j < NR_VECTORS; j++)
            accumulators[row][j] =
                multiply_add(column_sums[j], offset, accumulators[row][j]) * scale;
    }
}

/* Apply the bias, the SiLU gate and the residual to one tile, and store it. `is_in_bounds`, a
 * compile-time constant, states that every column of the panel is less than n. */
INLINE void apply_epilogue(const GemmParams *params, size_t panel, size_t first_row,
                           size_t row_count, AccumulatorRow *accumulators, bool is_in_bounds) {
    for (size_t row = 0; row < row_count; row++) {
        /* `left` and `right` are the vectors at the same offset in the two halves of the panel. */
        UNROLL for (size_t j = 0; j < NR_VECTORS / 2; j++) {
            FloatVector left = accumulators[row][j], right = accumulators[row][NR_VECTORS / 2 + j];
            if (params->bias) {
                left += load_floats(params->bias + panel * NR + j * LANES);
                right += load_floats(params->bias + panel * NR + j * LANES + NR / 2);
            }
            if (params->rounds_product) left = round_to_fp16(left), right = round_to_fp16(right);
            if (params->gated) {
                store_output(params, first_row + row, panel * (NR / 2) + j * LANES,
                             left / (1 + compute_exp(-left)) * right, is_in_bounds);
            } else {
                store_output(params, first_row + row, panel * NR + j * LANES, left, is_in_bounds);
                store_output(params, first_row + row, panel * NR + j * LANES + NR / 2, right,
                             is_in_bounds);
            }
        }
    }
}

typedef struct {
    const GemmParams *params;
    size_t panel_count, panels_per_task, tasks_per_m_block, rows_per_m_block;
    size_t group_count, groups_per_k_block, words_per_group;
    size_t scales_per_column, block_shift, lhs_tile_bytes;
    LhsFormat lhs_format;
    const RowQuantization *rows;
} GemmPlan;

/* Return a panel's scales as floats, in `buffer` if they are fp16. Prefetch the next panel's. */
INLINE const float *read_panel_scales(const GemmPlan *plan, size_t panel, AccumulatorRow *buffer) {
    const size_t word_count = plan->scales_per_column * (plan->params->fp16_scales ? NR / 2 : NR);
    const float *scales = plan->params->scales + panel * word_count;
    prefetch_next_lines(&(Prefetcher){(uintptr_t)(scales + word_count),
                                      ceil_div(word_count, WORDS_PER_CACHE_LINE)});
    if (!plan->params->fp16_scales) return scales;
    for (size_t block = 0; block < plan->scales_per_column; block++)
        UNROLL for (size_t j = 0; j < NR_VECTORS; j++)
            buffer[block][j] = load_halves((const uint16_t *)scales + block * NR + j * LANES);
    return (const float *)buffer;
}

/* Convert a K block to the format that suits the LHS, once for all row tiles, and point `rhs` to
 * the result. Return its format, which only the int8 microkernel reads. */
INLINE WeightFormat unpack_k_block(const GemmPlan *plan, size_t tile_count, bool sums_by_parts,
                                   KBlock *rhs, FloatVector *unpacked) {
    const size_t bits = plan->params->bits, word_count = rhs->group_count * plan->words_per_group;
    const bool is_amortized = tile_count > 2;
    if (plan->lhs_format == LHS_FLOAT && bits != 32)
        dispatch_dequantize(unpacked, *rhs, bits);
#if CENTER_INT4
    else if (plan->lhs_format == LHS_UINT8)
        center_int4(unpacked, rhs);
#endif
#if WIDEN_INT8
    else if (plan->lhs_format == LHS_INT16)
        unpack_int8_to_int16(unpacked, rhs);
#endif
    else if (!CENTER_INT4 && bits == 4 && is_amortized)
        unpack_int4(unpacked, rhs->weights, word_count, sums_by_parts ? 8 : 0);
    else if (UNPACK_INT8 && bits == 8 && is_amortized)
        unpack_int8(unpacked, rhs->weights, word_count);
    else
        return bits == 4 ? WEIGHTS_INT4 : WEIGHTS_INT8;
    rhs->weights = (const uint32_t *)unpacked;
    return bits == 4 ? WEIGHTS_INT4_UNPACKED : WEIGHTS_INT8_UNPACKED;
}

static void multiply_panel(const GemmPlan *plan, size_t panel, size_t first_row, size_t row_count) {
    /* The stores below cannot alias a local copy, so its fields need no reloading. */
    const GemmParams local_params = *plan->params, *params = &local_params;
    const size_t mr = get_mr(params), tile_count = ceil_div(row_count, mr);
    const char *packed_lhs =
        (const char *)params->workspace + first_row / mr * plan->lhs_tile_bytes;
    const size_t group_stride = plan->words_per_group * NR;
    const size_t zero_point_offset = panel * plan->scales_per_column * NR;
    const bool is_full_panel = (panel + 1) * get_outputs_per_panel(params) <= params->n;
    const Int8Scheme scheme = params->int8_activations == ACTIVATIONS_PER_ROW ? PER_ROW
                              : params->zero_points ? PER_BLOCK_WITH_ZERO_POINTS
                                                    : PER_BLOCK;
    const bool sums_by_parts = SUM_BY_PARTS && scheme == PER_ROW;
    AccumulatorRow scale_differences[MAX_INT8_GROUP_COUNT];
    FloatVector unpacked[(KC_WORDS + MAX_INT8_GROUP_COUNT) * NR_VECTORS]; /* with corrections */
    AccumulatorRow accumulators[MC];
    AccumulatorRow widened_scales[MAX_FP16_SCALE_BLOCKS];
    const float *scales = params->scales ? read_panel_scales(plan, panel, widened_scales) : NULL;

    for (size_t group = 0; group < plan->group_count; group += plan->groups_per_k_block) {
        KBlock rhs = {
            .weights = params->weights + (panel * plan->group_count + group) * group_stride,
            .scales = scales,
            .zero_points = params->zero_points ? params->zero_points + zero_point_offset : NULL,
            .first_group = group,
            .group_count = min_size(plan->groups_per_k_block, plan->group_count - group),
            .block_shift = plan->block_shift,
            .has_full_groups = params->block_size >= INT8_GROUP_SIZE,
        };
        Prefetcher prefetcher = {(uintptr_t)(rhs.weights + rhs.group_count * group_stride),
                                 ceil_div(group_stride / WORDS_PER_CACHE_LINE, tile_count)};
        if (sums_by_parts) {
            compute_scale_differences(scale_differences, &rhs);
            rhs.scales = (const float *)scale_differences;
        }
        const WeightFormat format = unpack_k_block(plan, tile_count, sums_by_parts, &rhs, unpacked);
        const bool is_last_k_block = group + rhs.group_count == plan->group_count;
        for (size_t tile = 0; tile < tile_count; tile++) {
            const void *lhs = packed_lhs + tile * plan->lhs_tile_bytes;
            const size_t row = tile * mr, m = min_size(mr, row_count - row);
            AccumulatorRow *sums =
                accumulators + (plan->group_count > plan->groups_per_k_block ? row : 0);
            if (is_last_k_block) prefetch_output(params, panel, first_row + row, m);
            if (plan->lhs_format == LHS_FLOAT)
                dispatch_f32_microkernel(sums, m, lhs, &rhs, &prefetcher);
#if WIDEN_INT8
            else if (plan->lhs_format == LHS_INT16)
                dispatch_int16_microkernel(sums, m, lhs, &rhs, &prefetcher);
#endif
            else
                dispatch_int8_microkernel(sums, m, lhs, &rhs, &prefetcher, format, scheme);
            if (!is_last_k_block) continue;
            if (scheme == PER_ROW)
                dequantize_rows(params, plan->rows + first_row + row, panel, m, sums);
            if (is_full_panel)
                apply_epilogue(params, panel, first_row + row, m, sums, true);
            else
                apply_epilogue(params, panel, first_row + row, m, sums, false);
        }
    }
}

static void run_multiply_task(void *context, size_t task_index) {
    const GemmPlan *plan = context;
    const size_t first_row = task_index / plan->tasks_per_m_block * plan->rows_per_m_block;
    const size_t first_panel = task_index % plan->tasks_per_m_block * plan->panels_per_task;
    for (size_t panel = first_panel;
         panel < min_size(first_panel + plan->panels_per_task, plan->panel_count); panel++)
        multiply_panel(plan, panel, first_row,
                       min_size(plan->rows_per_m_block, plan->params->m - first_row));
}

static void run_pack_task(void *context, size_t task_index) {
    const GemmParams *params = ((const GemmPlan *)context)->params;
    const size_t first_tile = task_index * TILES_PER_PACK_TASK;
    const size_t tile_count = ceil_div(params->m, get_mr(params));
    for (size_t tile = first_tile; tile < min_size(first_tile + TILES_PER_PACK_TASK, tile_count);
         tile++)
        pack_lhs_tile(params, tile);
}

static void compute_gemm(const GemmParams *params, ThreadPool *thread_pool) {
    if (!params->m) return;
    const size_t group_size = get_group_size(params);
    const size_t tile_count = ceil_div(params->m, get_mr(params));
    GemmPlan plan = {
        .params = params,
        .panel_count = ceil_div(params->n, get_outputs_per_panel(params)),
        .group_count = get_padded_k(params) / group_size,
        .words_per_group = group_size * params->bits / 32,
        .scales_per_column = get_padded_k(params) / params->block_size,
        .block_shift = (size_t)__builtin_ctzll(params->block_size / group_size),
        .lhs_tile_bytes = get_lhs_tile_bytes(params),
        .lhs_format = choose_lhs_format(params),
        .rows = get_row_quantizations(params),
    };
    /* Balance the K blocks and the M blocks, because a small remainder block is inefficient. */
    const size_t values_per_word = plan.lhs_format == LHS_FLOAT   ? 1
                                   : plan.lhs_format == LHS_INT16 ? 2
                                                                  : 4;
    const size_t max_group_count = KC_WORDS * values_per_word / group_size;
    plan.groups_per_k_block =
        ceil_div(plan.group_count, ceil_div(plan.group_count, max_group_count));
    plan.rows_per_m_block = ceil_div(tile_count, ceil_div(params->m, MC)) * get_mr(params);
    plan.panels_per_task = max_size(ceil_div(plan.panel_count, 64), params->m > 24 ? 1 : 3);
    plan.tasks_per_m_block = ceil_div(plan.panel_count, plan.panels_per_task);

    thread_pool->parallel_for(thread_pool, run_pack_task, &plan,
                              ceil_div(tile_count, TILES_PER_PACK_TASK));
    thread_pool->parallel_for(thread_pool, run_multiply_task, &plan,
                              ceil_div(params->m, plan.rows_per_m_block) * plan.tasks_per_m_block);
}
