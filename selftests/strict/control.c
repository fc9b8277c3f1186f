// SPDX-License-Identifier: GPL-2.0
/*
 * The files in /sys/kernel/debug/strict. `state` is JSON. `control` takes one
 * line at a time: an adapter's name or "all", a command, a word and a number.
 */
#include <linux/debugfs.h>
#include <linux/seq_file.h>

#include "strict.h"

struct command {
	char adapter[IB_DEVICE_NAME_MAX];
	char name[16];
	char word[24];
	u64 number;
};

static const char *const count_names[COUNT_COUNT] = {
	[COUNT_REGISTRATIONS] = "registrations",
	[COUNT_GAP_MAPS] = "gap_maps",
	[COUNT_INVALIDATIONS] = "invalidations",
	[COUNT_FENCED_SENDS] = "fenced_sends",
	[COUNT_STALLS] = "stalls",
	[COUNT_WRITES] = "writes",
	[COUNT_UNSIGNALLED_WRITES] = "unsignalled_writes",
	[COUNT_PEAK_WRITE_BYTES] = "peak_write_bytes",
	[COUNT_REPLAYS_SKIPPED] = "replays_skipped",
	[COUNT_INTERRUPTS] = "interrupts",
	[COUNT_SCRAMBLED] = "scrambled",
	[COUNT_LOST] = "lost",
	[COUNT_FORGOTTEN] = "forgotten",
};

static const char *const kind_names[KIND_COUNT] = {
	[KIND_QP] = "qp", [KIND_SRQ] = "srq", [KIND_CQ] = "cq", [KIND_PD] = "pd",
};

static const char *const queue_names[QUEUE_COUNT] = {
	[QUEUE_SEND] = "send", [QUEUE_RECEIVE] = "receive",
};

static const char *const layout_names[LAYOUT_COUNT] = {
	[LAYOUT_SCATTERED] = "scattered", [LAYOUT_MERGED] = "merged", [LAYOUT_SWIOTLB] = "swiotlb",
};

static DEFINE_MUTEX(mutex);	/* for the list, and so keeps its adapters */
static LIST_HEAD(adapters);
static struct dentry *directory;

void strict_control_add(struct strict_adapter *adapter)
{
	guard(mutex)(&mutex);
	list_add_tail(&adapter->link, &adapters);
}

void strict_control_remove(struct strict_adapter *adapter)
{
	guard(mutex)(&mutex);
	list_del(&adapter->link);
}

static void show_adapter(struct seq_file *file, struct strict_adapter *adapter)
{
	seq_printf(file, "\"%s\": {\"verbs\": {", adapter->rxe.ib_dev.name);
	for (int verb = 0; verb < VERB_COUNT; verb++) {
		struct strict_fault *fault = &adapter->faults[verb];

		seq_printf(file, "%s\"%s\": [%d, %d, %d]", verb ? ", " : "",
			   strict_verb_names[verb], atomic_read(&fault->calls),
			   atomic_read(&fault->failed), atomic_read(&fault->waiting));
	}
	seq_puts(file, "}");
	for (int count = 0; count < COUNT_COUNT; count++)
		seq_printf(file, ", \"%s\": %lld", count_names[count],
			   atomic64_read(&adapter->counts[count]));
	for (int kind = 0; kind < KIND_COUNT; kind++)
		seq_printf(file, ", \"%ss\": %u", kind_names[kind], strict_live(adapter, kind));
	seq_printf(file, ", \"slow_rnr_qps\": %u", strict_slow_rnr(adapter));
	seq_printf(file, ", \"running_qps\": %u, \"regions\": %d, \"mappings\": %d}",
		   strict_running(adapter, NULL), atomic_read(&adapter->regions),
		   atomic_read(&adapter->buffers));
}

static int state_show(struct seq_file *file, void *unused)
{
	struct strict_adapter *adapter;

	guard(mutex)(&mutex);
	seq_puts(file, "{");
	list_for_each_entry(adapter, &adapters, link) {
		show_adapter(file, adapter);
		if (!list_is_last(&adapter->link, &adapters))
			seq_puts(file, ",\n");
	}
	seq_puts(file, "}\n");
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(state);

static void zero_counts(struct strict_adapter *adapter)
{
	for (int verb = 0; verb < VERB_COUNT; verb++) {
		atomic_set(&adapter->faults[verb].calls, 0);
		atomic_set(&adapter->faults[verb].failed, 0);
	}
	for (int count = 0; count < COUNT_COUNT; count++)
		atomic64_set(&adapter->counts[count], 0);
}

static bool is(const struct command *command, const char *name)
{
	return !strcmp(command->name, name);
}

static int run(struct strict_adapter *adapter, const struct command *command)
{
	int verb = match_string(strict_verb_names, VERB_COUNT, command->word);
	int layout = match_string(layout_names, LAYOUT_COUNT, command->word);
	int kind = match_string(kind_names, KIND_PD, command->word);
	int queue = match_string(queue_names, QUEUE_COUNT, command->word);
	int number = min_t(u64, command->number, INT_MAX);

	if (is(command, "fail") && verb >= 0) {
		atomic_set(&adapter->faults[verb].fail_next, number);
	} else if (is(command, "delay") && verb >= 0 && verb < VERB_FIRST_ATOMIC) {
		WRITE_ONCE(adapter->faults[verb].delay_ms, number);
		wake_up_all(&adapter->delays);
	} else if (is(command, "event") && !strcmp(command->word, "device")) {
		return strict_device_event(adapter, number);
	} else if (is(command, "event") && kind >= 0) {
		strict_queue_event(adapter, kind, number);
	} else if (is(command, "interrupt")) {
		strict_queue_event(adapter, KIND_CQ, STRICT_COMPLETION);
	} else if (is(command, "flush")) {
		strict_flush(adapter, !strcmp(command->word, "forget"));
	} else if (is(command, "fail_at") && queue >= 0) {
		atomic_set(&adapter->fail_at[queue], number);
	} else if (is(command, "cut")) {
		strict_cut(adapter);
	} else if (is(command, "set") && !strcmp(command->word, "sends_left")) {
		atomic_set(&adapter->sends_left, number);
	} else if (is(command, "set") && !strcmp(command->word, "late_flushes")) {
		WRITE_ONCE(adapter->late_flushes, number);
	} else if (is(command, "layout") && layout >= 0) {
		WRITE_ONCE(adapter->layout, layout);
	} else if (is(command, "set") && !strcmp(command->word, "active")) {
		adapter->rxe.port.attr.state = number ? IB_PORT_ACTIVE : IB_PORT_DOWN;
	} else if (is(command, "set") && !strcmp(command->word, "stalled")) {
		strict_stall(adapter, number);
	} else if (is(command, "set") && !strcmp(command->word, "masked")) {
		strict_mask(adapter, number);
	} else if (is(command, "set") && !strcmp(command->word, "lost_id")) {
		WRITE_ONCE(adapter->lost_id, command->number);
	} else if (is(command, "calm")) {
		strict_calm(adapter);
	} else if (is(command, "zero")) {
		zero_counts(adapter);
	} else if (is(command, "audit")) {
		strict_audit(adapter);
	} else {
		return -EINVAL;
	}
	return 0;
}

static struct strict_adapter *named(const char *name)
{
	struct strict_adapter *adapter;

	list_for_each_entry(adapter, &adapters, link)
		if (!strcmp(adapter->rxe.ib_dev.name, name))
			return adapter;
	return NULL;
}

/* Without the mutex: removal takes it, and may last as long as the consumer likes. */
static int unplug(const struct command *command)
{
	struct strict_adapter *adapter;

	scoped_guard(mutex, &mutex) {
		adapter = named(command->adapter);
		if (!adapter)
			return -ENODEV;
		get_device(&adapter->rxe.ib_dev.dev);
	}
	strict_unplug(adapter, !strcmp(command->word, "rtnl"), command->number);
	put_device(&adapter->rxe.ib_dev.dev);
	return 0;
}

static int dispatch(const struct command *command)
{
	struct strict_adapter *adapter;
	int err = 0;

	if (is(command, "unplug"))
		return unplug(command);
	guard(mutex)(&mutex);
	if (strcmp(command->adapter, "all")) {
		adapter = named(command->adapter);
		return adapter ? run(adapter, command) : -ENODEV;
	}
	list_for_each_entry(adapter, &adapters, link)
		err = err ?: run(adapter, command);
	return err;
}

static ssize_t control_write(struct file *file, const char __user *data, size_t size, loff_t *at)
{
	struct command command = {};
	char line[128] = {};

	if (size >= sizeof(line))
		return -EINVAL;
	if (copy_from_user(line, data, size))
		return -EFAULT;
	if (sscanf(line, "%63s %15s %23s %llu", command.adapter, command.name, command.word,
		   &command.number) < 2)
		return -EINVAL;
	return dispatch(&command) ?: (ssize_t)size;
}

static const struct file_operations control_fops = {
	.owner = THIS_MODULE,
	.write = control_write,
};

void strict_control_init(void)
{
	directory = debugfs_create_dir("strict", NULL);
	debugfs_create_file("state", 0400, directory, NULL, &state_fops);
	debugfs_create_file("control", 0200, directory, NULL, &control_fops);
}

void strict_control_exit(void)
{
	debugfs_remove(directory);
}
