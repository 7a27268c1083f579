/* Compares the logits kernel with scalar reference code. */
#pragma once

#include "check_support.h"

static void check_reduce_logits(const KernelTable *kernels) {
    const size_t vocab_size = 1 + draw_below(3000);
    const int32_t target[] = {0, (int32_t)draw_below(vocab_size)};
    const double uniform_sample = (double)draw_below(1000) / 1000;
    double logprob, exp_sum = 0, preceding_mass = 0;
    int32_t token_id;
    LogitsParams params = {.row_count = 1, .vocab_size = vocab_size, .target_count = 1, .top_p = 1};
    params.logits = draw_floats(vocab_size, 12), params.targets = target;
    params.uniform_samples = &uniform_sample;
    params.logprobs = &logprob, params.token_ids = &token_id;
    kernels->reduce_logits(&params, &thread_pool);
    size_t argmax = 0;
    for (size_t i = 0; i < vocab_size; i++) {
        exp_sum += exp(params.logits[i]);
        if (params.logits[i] > params.logits[argmax]) argmax = i;
    }
    expect_near(kernels, "log-probability", logprob, params.logits[target[1]] - log(exp_sum), 1e-5);
    expect_near(kernels, "greedy token", token_id, (double)argmax, 0);

    const double expected_logprob = logprob;
    params.block_signs = draw_floats(ceil_div(vocab_size, FOLD_BUCKET_COUNT), 1);
    params.folds = allocate_zeroed(FOLD_BUCKET_COUNT * sizeof(float));
    kernels->reduce_logits(&params, &thread_pool);
    expect_near(kernels, "log-probability with folds", logprob, expected_logprob, 0);
    for (size_t bucket = 0; bucket < FOLD_BUCKET_COUNT; bucket++) {
        double expected = 0;
        for (size_t i = bucket; i < vocab_size; i += FOLD_BUCKET_COUNT)
            expected +=
                params.block_signs[i / FOLD_BUCKET_COUNT] * sqrt(exp(params.logits[i]) / exp_sum);
        expect_near(kernels, "fold", params.folds[bucket], expected, 1e-6);
    }

    params.block_signs = NULL;
    params.temperature = 1;
    kernels->reduce_logits(&params, &thread_pool);
    for (int32_t i = 0; i < token_id; i++) preceding_mass += exp(params.logits[i]) / exp_sum;
    const double half_mass = exp(params.logits[token_id]) / exp_sum / 2;
    expect_near(kernels, "sampled token", uniform_sample, preceding_mass + half_mass,
                half_mass + 1e-5);
}
