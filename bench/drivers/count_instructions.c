/* A qemu-user plugin that counts the guest's instructions, for qemu 9.0 or later. It prints the
 * running total to standard error whenever the guest closes MARKER_DESCRIPTOR, which is never open.
 *
 * qemu's packages do not install qemu-plugin.h, so the functions in use are declared here. */
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>

#define MARKER_DESCRIPTOR 987654321
#define AARCH64_SYSCALL_CLOSE 57
#define INLINE_ADD 0

typedef uint64_t PluginId;
typedef struct {
    void *scoreboard;
    size_t offset;
} Counter; /* one value per guest thread */

void *qemu_plugin_scoreboard_new(size_t element_size);
uint64_t qemu_plugin_u64_sum(Counter counter);
size_t qemu_plugin_tb_n_insns(const void *block);
void qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(void *block, int operation, Counter counter,
                                                       uint64_t operand);
void qemu_plugin_register_vcpu_tb_trans_cb(PluginId id, void (*callback)(PluginId, void *));
void qemu_plugin_register_vcpu_syscall_cb(PluginId id,
                                          void (*callback)(PluginId, unsigned, int64_t, uint64_t));

int qemu_plugin_version = 2;
static Counter instruction_count;

static void instrument_block(PluginId id, void *block) {
    qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(block, INLINE_ADD, instruction_count,
                                                      qemu_plugin_tb_n_insns(block));
}

/* qemu passes seven more syscall arguments, which the calling convention lets this ignore. */
static void print_count_at_marker(PluginId id, unsigned thread, int64_t number, uint64_t argument) {
    if (number == AARCH64_SYSCALL_CLOSE && argument == MARKER_DESCRIPTOR)
        fprintf(stderr, "instructions: %" PRIu64 "\n", qemu_plugin_u64_sum(instruction_count));
}

int qemu_plugin_install(PluginId id, const void *info, int argc, char **argv) {
    instruction_count.scoreboard = qemu_plugin_scoreboard_new(sizeof(uint64_t));
    qemu_plugin_register_vcpu_tb_trans_cb(id, instrument_block);
    qemu_plugin_register_vcpu_syscall_cb(id, print_count_at_marker);
    return 0;
}
