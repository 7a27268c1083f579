/* The logits driver: log-softmax at the target tokens, folds, and greedy or sampled token selection.
 *
 * `probs` are unnormalized probabilities in [0, 1]: the most likely token has 1. */
#pragma once

#include <stdatomic.h>
#include <stdlib.h>

#include "simd_math.h"

/* Float sums of this many terms are accumulated as doubles, which preserves small terms. */
#define SUM_BLOCK_SIZE 256
#define MAX_CHAIN_COUNT 4
_Static_assert(SUM_BLOCK_SIZE == FOLD_BUCKET_COUNT, "sum_exponentials folds one block at a time");

typedef struct {
    const LogitsParams *params;
    atomic_bool out_of_memory;
} LogitsContext;

/* Return the sum of exp((logit - max_logit) * scale). Store the terms in `probs` unless NULL.
 * Unless `fold` is NULL, add their square roots to it, with the sign of each block. */
INLINE double sum_exponentials(float *probs, const float *logits, size_t count, float max_logit,
                               float scale, float *fold, const float *block_signs) {
    double total = 0;
    for (size_t start = 0; start < count; start += SUM_BLOCK_SIZE) {
        const FloatVector sign = broadcast_float(fold ? block_signs[start / SUM_BLOCK_SIZE] : 0);
        FloatVector sum = broadcast_float(0);
        for (size_t i = start; i < min_size(start + SUM_BLOCK_SIZE, count); i += LANES) {
            FloatVector term =
                compute_exp((load_partial(logits + i, count - i, -INFINITY) - max_logit) * scale);
            if (probs) store_partial(probs + i, term, count - i);
            if (fold) {
                float *buckets = fold + (i - start);
                store_floats(buckets, multiply_add(sqrt_floats(term), sign, load_floats(buckets)));
            }
            sum += term;
        }
        total += reduce_sum(sum);
    }
    return total;
}

/* Write the fold of `row`, and return the sum of exp(logit - max_logit). */
static double fold_row(const LogitsParams *params, size_t row, const float *logits,
                       float max_logit) {
    const size_t count = params->vocab_size;
    const float *block_signs = params->block_signs + row * ceil_div(count, FOLD_BUCKET_COUNT);
    _Alignas(CACHE_LINE_BYTES) float fold[FOLD_BUCKET_COUNT] = {0};
    const double total = sum_exponentials(NULL, logits, count, max_logit, 1, fold, block_signs);
    const float scale = (float)(1 / sqrt(total));
    for (size_t i = 0; i < FOLD_BUCKET_COUNT; i++)
        params->folds[row * FOLD_BUCKET_COUNT + i] = fold[i] * scale;
    return total;
}

/* Return the sum (if `by_mass`) or the count of the `probs` that are at least `threshold`. */
static double sum_above_threshold(const float *probs, size_t count, float threshold, bool by_mass) {
    double total = 0;
    for (size_t start = 0; start < count; start += SUM_BLOCK_SIZE) {
        FloatVector sum = broadcast_float(0);
        for (size_t i = start; i < min_size(start + SUM_BLOCK_SIZE, count); i += LANES) {
            FloatVector x = load_partial(probs + i, count - i, -1);
            sum +=
                blend_floats(x >= threshold, by_mass ? x : broadcast_float(1), broadcast_float(0));
        }
        total += reduce_sum(sum);
    }
    return total;
}

/* Return the highest threshold for which sum_above_threshold is at least `min_total`. Floats in
 * [0, 1] are ordered like their bit patterns, so a 30-step binary search is exact, with no sort. */
static float find_probability_threshold(const float *probs, size_t count, double min_total,
                                        bool by_mass) {
    union {
        uint32_t bits;
        float value;
    } threshold = {0}, candidate;
    for (uint32_t bit = 1u << 29; bit; bit >>= 1) {
        candidate.bits = threshold.bits | bit;
        if (sum_above_threshold(probs, count, candidate.value, by_mass) >= min_total)
            threshold = candidate;
    }
    return threshold.value;
}

/* Compact `probs` and `token_ids` in place to the entries that are at least `threshold`, in order,
 * and return their count. Unless `has_token_ids`, an entry's index is its token ID. */
static size_t filter_tokens(float *probs, int32_t *token_ids, size_t count, float threshold,
                            bool has_token_ids) {
    size_t kept_count = 0;
    for (size_t start = 0; start < count; start += LANES) {
        if (reduce_max(load_partial(probs + start, count - start, -1)) < threshold) continue;
        for (size_t i = start; i < min_size(start + LANES, count); i++) {
            const float probability = probs[i];
            probs[kept_count] = probability;
            token_ids[kept_count] = has_token_ids ? token_ids[i] : (int32_t)i;
            kept_count += probability >= threshold;
        }
    }
    return kept_count;
}

/* Apply temperature, top-k and top-p, then invert the CDF, in token ID order, at `uniform_sample`.
 * Both filters keep every token that ties at their threshold. */
static int32_t sample_token(const LogitsParams *params, const float *logits, float max_logit,
                            double uniform_sample, float *probs, int32_t *token_ids) {
    size_t count = params->vocab_size;
    const float scale = fminf(1 / params->temperature, 1e30f);
    double mass = sum_exponentials(probs, logits, count, max_logit, scale, NULL, NULL);
    float threshold = 0;
    if (params->top_k && params->top_k < count) {
        threshold = find_probability_threshold(probs, count, (double)params->top_k, false);
        mass = sum_above_threshold(probs, count, threshold, true);
    }
    /* The probs below this bound sum to less than top-p discards, so its search can omit them. */
    const float lower_bound = (float)((1 - params->top_p) * mass / (double)count);
    count =
        filter_tokens(probs, token_ids, count, fmaxf(fmaxf(threshold, lower_bound), 1e-37f), false);
    if (params->top_p < 1) {
        threshold = find_probability_threshold(probs, count, params->top_p * mass, true);
        count = filter_tokens(probs, token_ids, count, threshold, true);
    }
    double remaining_mass = uniform_sample * sum_above_threshold(probs, count, 0, true);
    size_t index = 0;
    while (index + 1 < count && (remaining_mass -= probs[index]) >= 0) index++;
    return token_ids[index];
}

/* Return the largest logit, or NaN if any is NaN. Independent maxima hide the latency of max. */
static float find_max_logit(const float *logits, size_t count) {
    FloatVector maxima[MAX_CHAIN_COUNT];
    IntVector is_nan = broadcast_int(0);
    UNROLL for (size_t j = 0; j < MAX_CHAIN_COUNT; j++) maxima[j] = broadcast_float(-INFINITY);
    size_t i = 0;
    for (; i + MAX_CHAIN_COUNT * LANES <= count; i += MAX_CHAIN_COUNT * LANES) {
        UNROLL for (size_t j = 0; j < MAX_CHAIN_COUNT; j++) {
            const FloatVector x = load_floats(logits + i + j * LANES);
            maxima[j] = max_floats(x, maxima[j]);
            is_nan |= x != x;
        }
    }
    UNROLL for (size_t j = 1; j < MAX_CHAIN_COUNT; j++)
        maxima[0] = max_floats(maxima[j], maxima[0]);
    for (; i < count; i += LANES) {
        const FloatVector x = load_partial(logits + i, count - i, -INFINITY);
        maxima[0] = max_floats(x, maxima[0]);
        is_nan |= x != x;
    }
    return reduce_sum(convert_to_floats(is_nan)) ? NAN : reduce_max(maxima[0]);
}

/* Return the first index of `max_logit`. */
static int32_t find_argmax(const float *logits, size_t count, float max_logit) {
    size_t index = 0;
    while (index + SUM_BLOCK_SIZE < count &&
           find_max_logit(logits + index, SUM_BLOCK_SIZE) != max_logit)
        index += SUM_BLOCK_SIZE;
    while (index + 1 < count && logits[index] != max_logit) index++;
    return (int32_t)index;
}

/* Return the index of the first target whose row is at least `row`. */
static size_t find_first_target(const LogitsParams *params, size_t row) {
    size_t low = 0, high = params->target_count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if ((size_t)params->targets[2 * middle] < row)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void run_logits_task(void *task_context, size_t row) {
    LogitsContext *context = task_context;
    const LogitsParams *params = context->params;
    const size_t count = params->vocab_size;
    const bool is_sampling = params->temperature > 0;
    const float *logits = params->logits + row * count;

    float *scratch = NULL;
    if ((is_sampling || params->softcap > 0) && !(scratch = malloc(2 * count * sizeof(float)))) {
        context->out_of_memory = true;
        return;
    }
    if (params->softcap > 0) {
        for (size_t i = 0; i < count; i += LANES)
            store_partial(scratch + i,
                          apply_softcap(load_partial(logits + i, count - i, 0), params->softcap),
                          count - i);
        logits = scratch;
    }
    const float max_logit = find_max_logit(logits, count);

    const size_t begin = find_first_target(params, row), end = find_first_target(params, row + 1);
    if (begin < end || params->block_signs) {
        const double sum = params->block_signs
                               ? fold_row(params, row, logits, max_logit)
                               : sum_exponentials(NULL, logits, count, max_logit, 1, NULL, NULL);
        const double log_sum = log1p(sum - 1); /* the symbol `log` would require glibc 2.29 */
        for (size_t i = begin; i < end; i++)
            params->logprobs[i] = (double)logits[params->targets[2 * i + 1]] - max_logit - log_sum;
    }
    if (!isfinite(max_logit))
        params->token_ids[row] = -1;
    else if (!is_sampling)
        params->token_ids[row] = find_argmax(logits, count, max_logit);
    else
        params->token_ids[row] =
            sample_token(params, logits, max_logit, params->uniform_samples[row], scratch,
                         (int32_t *)(scratch + count));
    free(scratch);
}

static bool reduce_logits(const LogitsParams *params, ThreadPool *thread_pool) {
    LogitsContext context = {params, false};
    thread_pool->parallel_for(thread_pool, run_logits_task, &context, params->row_count);
    return !context.out_of_memory;
}
