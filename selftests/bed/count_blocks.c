// SPDX-License-Identifier: GPL-2.0
/*
 * A QEMU plug-in that counts how often each block of kernel code runs, on a
 * guest with one CPU. It takes out=PATH, a file that blocks.py reads meanwhile.
 */
#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_BLOCKS (1 << 22)
#define LOCK_PREFIX 0xf0
#define CALL_REL32 0xe8
#define JMP_REL32 0xe9

/* Debian does not package qemu-plugin.h. These are as in QEMU 10. */
int qemu_plugin_version = 4;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*cb)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *tb, void (*cb)(unsigned int, void *), int flags,
					  void *data);
uint64_t qemu_plugin_tb_vaddr(void *tb);
size_t qemu_plugin_tb_n_insns(void *tb);
void *qemu_plugin_tb_get_insn(void *tb, size_t index);
uint64_t qemu_plugin_insn_vaddr(void *insn);
size_t qemu_plugin_insn_data(void *insn, void *dest, size_t len);

struct block {
	uint64_t address, runs;
	uint32_t instructions, atomics;
	uint64_t target;
};

static struct {
	uint64_t used;
	struct block blocks[MAX_BLOCKS];
} *table;

static void executed(unsigned int cpu, void *block)
{
	((struct block *)block)->runs++;
}

/* Returns where @insn leads if it is a direct call or a long jump, and otherwise 0. */
static uint64_t target_of(void *insn)
{
	struct __attribute__((packed)) {
		uint8_t opcode;
		int32_t distance;
	} code;

	if (qemu_plugin_insn_data(insn, &code, sizeof(code)) != sizeof(code) ||
	    (code.opcode != CALL_REL32 && code.opcode != JMP_REL32))
		return 0;
	return qemu_plugin_insn_vaddr(insn) + sizeof(code) + code.distance;
}

static void translated(uint64_t id, void *tb)
{
	struct block *block = &table->blocks[table->used];
	uint64_t address = qemu_plugin_tb_vaddr(tb);

	/* User space has the lower half of the addresses. */
	if ((int64_t)address >= 0 || table->used == MAX_BLOCKS)
		return;
	block->address = address;
	block->instructions = qemu_plugin_tb_n_insns(tb);
	for (size_t i = 0; i < block->instructions; i++) {
		uint8_t first;

		qemu_plugin_insn_data(qemu_plugin_tb_get_insn(tb, i), &first, 1);
		block->atomics += first == LOCK_PREFIX;
	}
	block->target = target_of(qemu_plugin_tb_get_insn(tb, block->instructions - 1));
	table->used++;
	qemu_plugin_register_vcpu_tb_exec_cb(tb, executed, 0, block);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv)
{
	int file = argc == 1 ? open(argv[0] + strlen("out="), O_RDWR | O_CREAT | O_TRUNC, 0600) : -1;

	if (file < 0 || ftruncate(file, sizeof(*table)))
		return 1;
	table = mmap(NULL, sizeof(*table), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	if (table == MAP_FAILED)
		return 1;
	qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
	return 0;
}
