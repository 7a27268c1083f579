/* The random inputs, assertions and thread pool of check_kernels.c. */
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static uint64_t random_state = 1;
static int failure_count;
static void *allocations[64];
static size_t allocation_count;

static uint32_t draw_uint32(void) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(random_state >> 32);
}

static size_t draw_below(size_t limit) { return draw_uint32() % limit; }

/* Allocate exactly `byte_count` bytes, so that AddressSanitizer detects any overrun. */
static void *allocate_zeroed(size_t byte_count) {
    return allocations[allocation_count++] = calloc(byte_count, 1);
}

static void free_allocations(void) {
    while (allocation_count) free(allocations[--allocation_count]);
}

static float *draw_floats(size_t count, float max_magnitude) {
    float *values = allocate_zeroed(count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = max_magnitude * ((float)draw_below(2001) / 1000 - 1);
    return values;
}

static void expect_near(const KernelTable *kernels, const char *label, double actual,
                        double expected, double tolerance) {
    if (fabs(actual - expected) <= tolerance) return;
    if (failure_count++ < 10)
        printf("%s %s: got %.8g, expected %.8g\n", kernels->name, label, actual, expected);
}

static void run_tasks_in_reverse(ThreadPool *self, TaskFunction task, void *context,
                                 size_t task_count) {
    while (task_count--) task(context, task_count);
}
static ThreadPool thread_pool = {run_tasks_in_reverse};
