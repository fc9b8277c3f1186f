// SPDX-License-Identifier: GPL-2.0
/*
 * The active side: one job at a time, of PUTs and GETs to one peer. Like a
 * server's bulk descriptors, each of its own needs two events to unlink.
 *
 * Writing the fields of struct job to the parameter "job" starts one, and
 * writing "stop" lets it run out. Reading gives its counts.
 *
 * The lock of the module's parameters guards the job and the senders;
 * tally_lock guards the tally.
 */
#include "exerciser.h"

#define MAX_ERRNO_COUNTED	150
#define PAUSE_AFTER_ERROR_MS	200

static unsigned int pause_ms;	/* after each operation */
module_param(pause_ms, uint, 0600);

struct job {
	lnet_nid_t peer;
	unsigned int get_percent;
	unsigned int smallest, largest;
	unsigned int depth;
	unsigned int count;	/* operations in all, or 0 for no end */
	unsigned int shortfall;	/* by which a GET's source is smaller than its sink */
	unsigned int timeout;	/* seconds that an operation may take */
	unsigned int linger;	/* seconds that LNet gets to unlink a failed one */
	unsigned int seed;
	unsigned int ack;	/* whether a PUT asks for one */
};

struct tally {
	unsigned int active;
	u64 begun, good, failed, wrong;
	u64 unanswered;		/* ended by the timeout, with no error reported */
	u64 held;		/* failed, and still linked after lingering */
	u64 bytes;		/* that LNet reported as moved */
	u64 wrong_bytes;
	unsigned int slowest_ms;
	unsigned int errors[MAX_ERRNO_COUNTED + 1];
};

struct operation {
	bool get;
	bool awaits_answer;
	unsigned int size;
	unsigned int expected;	/* the length of a right answer */
	unsigned int window, offset;
	bool held;
	struct descriptor descriptor;
};

struct sender {
	struct work_struct work;
	struct buffer sink;
	u64 random;
};

static struct job job;
static struct sender senders[MAX_DEPTH];
static unsigned int sender_count;
static bool stopping;
static struct tally tally;
static DEFINE_SPINLOCK(tally_lock);

static unsigned int between(struct sender *sender, unsigned int least, unsigned int most)
{
	sender->random = sender->random * 6364136223846793005ULL + 1442695040888963407ULL;
	return least + (u32)(sender->random >> 33) % (most - least + 1);
}

static void choose(struct sender *sender, struct operation *op)
{
	/* Each power of two is as likely a limit as any other. */
	unsigned int limit = 1U << between(sender, order_base_2(job.smallest ?: 1),
					   order_base_2(job.largest ?: 1));

	op->get = between(sender, 0, 99) < job.get_percent;
	op->awaits_answer = op->get || job.ack;
	op->size = clamp(between(sender, limit / 2, limit + limit / 8), job.smallest, job.largest);
	op->expected = op->size - (op->get ? job.shortfall : 0);
	op->window = between(sender, 0, WINDOWS - 1);
	op->offset = between(sender, 0, LNET_MTU - op->size);
	/* The C driver garbles an immediate message whose source crosses a page. */
	if (op->size <= PAGE_SIZE)
		op->offset &= PAGE_MASK;
	if (op->expected < op->size)
		op->offset = LNET_MTU - op->expected;
}

static unsigned int origin(const struct operation *op)
{
	return op->window * WINDOW_STEP + op->offset;
}

static int launch(const struct operation *op)
{
	struct lnet_handle_md handle = op->descriptor.handle;
#ifdef O2IB_HAVE_LARGE_PUT
	struct lnet_processid id = { .pid = LNET_PID_LUSTRE }, *peer = &id;
	struct lnet_nid *self = NULL;

	lnet_nid4_to_nid(job.peer, &id.nid);
#else
	struct lnet_process_id peer = { job.peer, LNET_PID_LUSTRE };
	lnet_nid_t self = LNET_NID_ANY;
#endif

	if (op->get)
		return LNetGet(self, handle, peer, get_portal, op->window, op->offset, false);
	return LNetPut(self, handle, job.ack ? LNET_ACK_REQ : LNET_NOACK_REQ, peer, PUT_PORTAL, 0, 0,
		       (u64)op->size << 32 | origin(op));
}

static bool within(struct completion *completion, unsigned int seconds)
{
	return wait_for_completion_interruptible_timeout(completion, seconds * HZ) > 0;
}

/* Returns once LNet has let go of the buffer: with an error, or 1 if time ran out. */
static int perform(struct sender *sender, struct operation *op)
{
	struct descriptor *descriptor = &op->descriptor;
	struct lnet_md md = describe(descriptor,
				     op->get ? sender->sink.bytes : pattern.bytes + origin(op),
				     op->size, 1 + op->awaits_answer,
				     LNET_MD_TRUNCATE | LNET_MD_NO_TRACK_RESPONSE);
	int rc;

	if (op->get)
		sink_erase(&sender->sink, op->size);
	rc = LNetMDBind(&md, LNET_UNLINK, &descriptor->handle);
	if (rc)
		return rc;
	rc = launch(op);
	if (!rc && !within(&descriptor->ended, job.timeout))
		rc = 1;
	if (!rc && within(&descriptor->unlinked, job.linger))
		return descriptor->status;
	op->held = !rc && job.linger;
	LNetMDUnlink(descriptor->handle);
	wait_for_completion(&descriptor->unlinked);
	return rc ?: descriptor->status;
}

static void record(const struct sender *sender, const struct operation *op, int rc,
		   unsigned int ms)
{
	const struct descriptor *answer = &op->descriptor;
	unsigned int wrong = 0;

	if (!rc && op->get)
		wrong = sink_wrong(&sender->sink, op->size, origin(op), answer->length);

	spin_lock(&tally_lock);
	if (rc > 0) {
		tally.unanswered++;
	} else if (rc) {
		tally.failed++;
		tally.errors[min(-rc, MAX_ERRNO_COUNTED)]++;
	} else if (op->awaits_answer && (wrong || !answer->answered || answer->length != op->expected)) {
		tally.wrong++;
	} else {
		tally.good++;
	}
	tally.held += op->held;
	tally.bytes += rc ? 0 : answer->length;
	tally.wrong_bytes += wrong;
	tally.slowest_ms = max(tally.slowest_ms, ms);
	spin_unlock(&tally_lock);
}

/* Counts the next operation as begun, or else the sender as finished. */
static bool go_on(void)
{
	bool more;

	spin_lock(&tally_lock);
	more = !READ_ONCE(stopping) && (!job.count || tally.begun < job.count);
	if (more)
		tally.begun++;
	else
		tally.active--;
	spin_unlock(&tally_lock);
	return more;
}

static void send_all(struct work_struct *work)
{
	struct sender *sender = container_of(work, struct sender, work);

	while (go_on()) {
		unsigned long start = jiffies;
		struct operation op = {};
		int rc;

		choose(sender, &op);
		rc = perform(sender, &op);
		record(sender, &op, rc, jiffies_to_msecs(jiffies - start));
		if (rc)
			msleep(PAUSE_AFTER_ERROR_MS);
		else if (pause_ms)
			msleep(pause_ms);
		cond_resched();
	}
}

void initiator_stop(void)
{
	WRITE_ONCE(stopping, true);
	while (sender_count) {
		struct sender *sender = &senders[--sender_count];

		flush_work(&sender->work);
		buffer_free(&sender->sink);
	}
}

static bool parse(const char *line, struct job *new)
{
	char nid[64];

	if (sscanf(line, "%63s %u %u %u %u %u %u %u %u %u %u", nid, &new->get_percent,
		   &new->smallest, &new->largest, &new->depth, &new->count, &new->shortfall,
		   &new->timeout, &new->linger, &new->seed, &new->ack) != 11)
		return false;
	new->peer = libcfs_str2nid(nid);
	return new->peer != LNET_NID_ANY && new->shortfall <= new->smallest &&
	       new->smallest <= new->largest && new->largest <= LNET_MTU && new->depth <= MAX_DEPTH;
}

static int job_set(const char *line, const struct kernel_param *param)
{
	struct job new;

	if (sysfs_streq(line, "stop")) {
		WRITE_ONCE(stopping, true);
		return 0;
	}
	if (!workers || !parse(line, &new))
		return -EINVAL;
	if (READ_ONCE(tally.active))
		return -EBUSY;
	initiator_stop();

	for (; sender_count < new.depth; sender_count++) {
		struct sender *sender = &senders[sender_count];

		if (sink_alloc(&sender->sink, new.get_percent ? new.largest : 0))
			return -ENOMEM;
		sender->random = (u64)new.seed << 32 | sender_count;
		INIT_WORK(&sender->work, send_all);
	}
	job = new;
	tally = (struct tally){ .active = job.depth };
	WRITE_ONCE(stopping, false);
	for (unsigned int i = 0; i < sender_count; i++)
		queue_work(workers, &senders[i].work);
	return 0;
}

static int job_show(char *page, const struct kernel_param *param)
{
	int used;

	spin_lock(&tally_lock);
	used = scnprintf(page, PAGE_SIZE,
			 "{active: %u, good: %llu, failed: %llu, wrong: %llu, unanswered: %llu, held: %llu, bytes: %llu, wrong_bytes: %llu, slowest_ms: %u, errors: {",
			 tally.active, tally.good, tally.failed, tally.wrong, tally.unanswered,
			 tally.held, tally.bytes, tally.wrong_bytes, tally.slowest_ms);
	for (unsigned int i = 0; i <= MAX_ERRNO_COUNTED; i++)
		if (tally.errors[i])
			used += scnprintf(page + used, PAGE_SIZE - used, "%u: %u, ", i,
					  tally.errors[i]);
	spin_unlock(&tally_lock);
	return used + scnprintf(page + used, PAGE_SIZE - used, "}}\n");
}

module_param_call(job, job_set, job_show, NULL, 0600);
