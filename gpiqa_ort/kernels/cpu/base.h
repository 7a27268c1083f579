/* The size arithmetic and the thread pool that all kernels share. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CACHE_LINE_BYTES 64

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t round_up(size_t a, size_t b) { return ceil_div(a, b) * b; }

typedef void (*TaskFunction)(void *context, size_t task_index);

typedef struct ThreadPool {
    /* Call `task` for each index in [0, task_count), and return when all calls have finished. */
    void (*parallel_for)(struct ThreadPool *self, TaskFunction task, void *context,
                         size_t task_count);
} ThreadPool;
