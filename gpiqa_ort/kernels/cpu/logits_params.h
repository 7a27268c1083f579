/* The arguments of the logits kernel. */
#pragma once

#include "base.h"

#define FOLD_BUCKET_COUNT 256 /* part of the run format; see engine/folding.py */

/* Reduce rows of logits to the log-probabilities of `targets` and to one next token per row.
 *
 * With `block_signs`, also fold each row: split the square roots of its probabilities into blocks
 * of FOLD_BUCKET_COUNT, multiply each block by its sign, and add the blocks. */
typedef struct {
    size_t row_count, vocab_size, target_count;
    float softcap, temperature, top_p; /* temperature 0 selects the first argmax */
    size_t top_k;                      /* 0 for no limit */
    const float *logits;               /* [row_count][vocab_size] */
    const int32_t *targets;            /* [target_count][row, token ID], sorted by row */
    const double *uniform_samples;     /* [row_count] in [0, 1); read only if temperature > 0 */
    const float *block_signs;          /* [row_count][blocks], or NULL to compute no folds */
    float *folds;                      /* [row_count][FOLD_BUCKET_COUNT] */
    double *logprobs;                  /* [target_count] */
    int32_t *token_ids;                /* [row_count]; -1 where the row's softmax is NaN */
} LogitsParams;
