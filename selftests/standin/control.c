// SPDX-License-Identifier: GPL-2.0
/*
 * The fixture's life cycle, and /sys/kernel/debug/standin/ctl. Write one
 * command, then read one line of JSON from the same descriptor:
 *
 *   exec 3<>/sys/kernel/debug/standin/ctl
 *   echo up interface=eth0 >&3; cat <&3
 *   echo send to=10.0.0.2@o2ib op=put size=4096 ack=1 wait_ms=9000 >&3; cat <&3
 *
 * A command that fails answers {"errno":N}. Every argument is key=value, and
 * nid= or from= may be left out to mean the first NI.
 *
 * up        net= interface= address= large_nid= cpts=MASK, and any tunable
 * down      nid=
 * nis       lists the NIs, their tunables and fatal flags
 * ioctl     nid= op=peers|conns|debug_peer|disconnect|del_peer|dev_prio|
 *           conns_per_peer peer= value=
 * send      starts a job: from= to= op=put|get|mix size= ack= count= ms= depth=
 *           local=SHAPE remote=SHAPE portal= routed= dest= greedy= workers=
 *           vmflush= seed= patience_ms= wait_ms=
 * wait      job= ms= stop=; reports on a job, and forgets it once it is done
 * policy    what happens to arriving PUTs and GETs:
 *           mode=accept|delay|hold|drop|refuse|stall ms= peer= count=
 * release   count= drop=; receives what is held
 * counters  totals since the module was loaded
 * events    takes the latest finalisations and peer-down notices
 * kept      free=; whether any kept buffer has changed
 * set       fail_sends= health= short_maps= no_replies= gpu= lnd_timeout= verbose=
 */
#include <linux/debugfs.h>
#include <linux/inet.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "standin.h"

#define ANSWER_SIZE SZ_128K

DEFINE_SPINLOCK(standin_lock);
struct workqueue_struct *standin_wq;
static struct dentry *directory;

struct session {
	struct mutex mutex;	/* one command or read at a time */
	loff_t pos;
	size_t len;
	char answer[ANSWER_SIZE];
};

static const struct {
	const char *name;
	int (*run)(struct standin_cmd *cmd);
} commands[] = {
	{ "up", standin_cmd_up },
	{ "down", standin_cmd_down },
	{ "nis", standin_cmd_nis },
	{ "ioctl", standin_cmd_ioctl },
	{ "send", standin_cmd_send },
	{ "wait", standin_cmd_wait },
	{ "policy", standin_cmd_policy },
	{ "release", standin_cmd_release },
	{ "counters", standin_cmd_counters },
	{ "events", standin_cmd_events },
	{ "kept", standin_cmd_kept },
	{ "set", standin_cmd_set },
};

const char *standin_arg(struct standin_cmd *cmd, const char *key)
{
	for (int i = 0; i < cmd->count; i++) {
		if (!strcmp(cmd->args[i].key, key)) {
			cmd->args[i].used = true;
			return cmd->args[i].value;
		}
	}
	return NULL;
}

s64 standin_arg_int(struct standin_cmd *cmd, const char *key, s64 fallback)
{
	const char *text = standin_arg(cmd, key);

	if (text && kstrtos64(text, 0, &fallback))
		cmd->malformed = true;
	return fallback;
}

u64 standin_arg_nid(struct standin_cmd *cmd, const char *key, u64 fallback)
{
	const char *text = standin_arg(cmd, key), *end;
	__be32 addr = 0;
	u16 net = 0;

	if (!text)
		return fallback;
	if (!in4_pton(text, -1, (u8 *)&addr, '@', &end) || !str_has_prefix(end, "@o2ib") ||
	    (end[5] && kstrtou16(end + 5, 10, &net)))
		cmd->malformed = true;
	return 5ULL << 48 | (u64)net << 32 | be32_to_cpu(addr);
}

/* To be asked once every known argument has been read. */
bool standin_args_bad(const struct standin_cmd *cmd)
{
	for (int i = 0; i < cmd->count; i++)
		if (!cmd->args[i].used)
			return true;
	return cmd->malformed;
}

/* Closes a JSON list whose items each end in a comma. */
void standin_list_end(struct seq_buf *out)
{
	if (!seq_buf_has_overflowed(out) && out->buffer[out->len - 1] == ',')
		out->len--;
	seq_buf_printf(out, "]");
}

static int run(struct standin_cmd *cmd, char *line)
{
	const char *name = strsep(&line, " ");
	char *word;

	while ((word = strsep(&line, " "))) {
		if (cmd->count == STANDIN_MAX_ARGS || !strchr(word, '='))
			return -EINVAL;
		cmd->args[cmd->count].key = strsep(&word, "=");
		cmd->args[cmd->count++].value = word;
	}
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		if (!strcmp(commands[i].name, name))
			return commands[i].run(cmd);
	return -ENOTTY;
}

static ssize_t ctl_write(struct file *file, const char __user *from, size_t len, loff_t *pos)
{
	struct standin_cmd *cmd __free(kfree) = kzalloc(sizeof(*cmd), GFP_KERNEL);
	char *line __free(kfree) = memdup_user_nul(from, min(len, PAGE_SIZE));
	struct session *s = file->private_data;
	int err;

	if (IS_ERR(line))
		return PTR_ERR(no_free_ptr(line));
	if (!cmd)
		return -ENOMEM;

	guard(mutex)(&s->mutex);
	seq_buf_init(&cmd->out, s->answer, sizeof(s->answer) - 1);
	err = run(cmd, strim(line));
	if (seq_buf_has_overflowed(&cmd->out))
		err = -EOVERFLOW;
	if (err) {
		seq_buf_clear(&cmd->out);
		seq_buf_printf(&cmd->out, "{\"errno\":%d}", -err);
	} else if (!seq_buf_used(&cmd->out)) {
		seq_buf_printf(&cmd->out, "{}");
	}
	s->len = seq_buf_used(&cmd->out);
	s->answer[s->len++] = '\n';
	s->pos = 0;
	return len;
}

static ssize_t ctl_read(struct file *file, char __user *to, size_t len, loff_t *pos)
{
	struct session *s = file->private_data;

	guard(mutex)(&s->mutex);
	return simple_read_from_buffer(to, len, &s->pos, s->answer, s->len);
}

static int ctl_open(struct inode *inode, struct file *file)
{
	struct session *s = kvmalloc(sizeof(*s), GFP_KERNEL);

	if (!s)
		return -ENOMEM;
	mutex_init(&s->mutex);
	s->pos = 0;
	s->len = 0;
	file->private_data = s;
	return nonseekable_open(inode, file);
}

static int ctl_release(struct inode *inode, struct file *file)
{
	kvfree(file->private_data);
	return 0;
}

static const struct file_operations ctl_fops = {
	.owner = THIS_MODULE,
	.open = ctl_open,
	.read = ctl_read,
	.write = ctl_write,
	.release = ctl_release,
};

static void patrol(struct work_struct *work)
{
	standin_ops_expire();
	standin_msgs_check();
	queue_delayed_work(standin_wq, to_delayed_work(work), HZ / 10);
}

static DECLARE_DELAYED_WORK(patrol_work, patrol);

int o2ib_shim_register(void)
{
	int err = standin_cpts_init();

	if (err)
		return err;
	standin_buffer_init();
	standin_wq = alloc_workqueue("standin", WQ_UNBOUND, 0);
	if (!standin_wq)
		return -ENOMEM;
	queue_delayed_work(standin_wq, &patrol_work, HZ);
	directory = debugfs_create_dir("standin", NULL);
	debugfs_create_file("ctl", 0600, directory, NULL, &ctl_fops);
	return 0;
}

void o2ib_shim_unregister(void)
{
	debugfs_remove_recursive(directory);
	cancel_delayed_work_sync(&patrol_work);
	standin_receive_exit();
	destroy_workqueue(standin_wq);
	standin_jobs_exit();
	standin_buffer_exit();
	WARN(standin_counted(COUNT_GPU_MAPS) != standin_counted(COUNT_GPU_UNMAPS),
	     "standin: GPU maps and unmaps do not pair up\n");
}
