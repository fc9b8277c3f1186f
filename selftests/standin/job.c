// SPDX-License-Identifier: GPL-2.0
/*
 * Jobs: the PUTs and GETs that this node starts.
 *
 * A job has @depth lanes, each with one operation at a time. The commanding
 * task sends the first of each lane. The next is sent from the completion of
 * the last, as an LNet event handler would, or with @workers from a pool of
 * threads.
 */
#include <linux/prandom.h>
#include <linux/random.h>
#include <linux/slab.h>
#include <linux/xarray.h>

#include "standin.h"

#define MAX_DEPTH	4096
#define MAX_OUTCOMES	16
#define FAILURE_PAUSE	(HZ / 20)

enum kind { KIND_PUT, KIND_GET, KIND_MIX };

static const char *const kind_names[] = { "put", "get", "mix" };

struct request {
	u64 local, remote;
	u32 size;
	bool get, ack, routed;
};

struct lane {
	struct delayed_work work;
	struct job *job;
};

/* The operations that ended with one status and health. */
struct outcome {
	int status;
	enum o2ib_health health;
	u64 count;
	s64 min_us, max_us;
};

struct job {
	struct kref ref;
	u32 id;
	struct o2ib_ni *ni;
	struct request request;
	u64 to, dest;
	u32 portal;
	bool mix, greedy, workers, vmflush;
	unsigned long patience;
	struct rnd_state random;
	u64 count;
	ktime_t began, deadline, ended;

	bool stopped;
	u32 running;
	u64 issued, bytes, corrupt;
	u32 last_len;
	struct outcome outcomes[MAX_OUTCOMES];
	struct lane lanes[];
};

struct standin_op {
	struct hlist_node link;		/* in @awaiting, which holds a reference */
	refcount_t ref;
	struct lane *lane;
	struct standin_buffer *buffer;
	u64 cookie;
	u32 type;
	u32 len;
	bool sent;
	unsigned long expiry;
	ktime_t began;
	int status;
	enum o2ib_health health;
};

static DEFINE_XARRAY_ALLOC1(jobs);	/* erased under standin_lock */
static u32 next_job;
static DECLARE_WAIT_QUEUE_HEAD(job_done);
static DEFINE_HASHTABLE(awaiting, 8);
static u64 last_cookie;

static void lane_next(struct lane *lane);

static void job_free(struct kref *ref)
{
	kvfree(container_of(ref, struct job, ref));
}

static void account(struct job *job, const struct standin_op *op, bool intact)
{
	s64 us = ktime_us_delta(ktime_get(), op->began);
	struct outcome *o = job->outcomes;

	guard(spinlock)(&standin_lock);
	while (o < job->outcomes + MAX_OUTCOMES - 1 && o->count &&
	       (o->status != op->status || o->health != op->health))
		o++;
	if (!o->count++)
		*o = (struct outcome){ op->status, op->health, 1, us, us };
	o->min_us = min(o->min_us, us);
	o->max_us = max(o->max_us, us);
	if (!intact) {
		job->corrupt++;
	} else if (!op->status) {
		job->bytes += op->len;
		job->last_len = op->len;
	}
}

static void op_put(struct standin_op *op)
{
	struct lane *lane = op->lane;
	bool failed, intact;

	if (!refcount_dec_and_test(&op->ref))
		return;
	failed = op->status;
	intact = op->len != U32_MAX;
	if (op->buffer)
		intact &= standin_buffer_finish(op->buffer, !failed, op->len);
	account(lane->job, op, intact);
	kfree(op);
	if (failed || lane->job->workers)
		queue_delayed_work(standin_wq, &lane->work, failed ? FAILURE_PAUSE : 0);
	else
		lane_next(lane);
}

struct standin_op *standin_op_get(struct standin_op *op)
{
	refcount_inc(&op->ref);
	return op;
}

struct standin_buffer *standin_op_buffer(const struct standin_op *op)
{
	return op->buffer;
}

/* The operation that awaits this ACK or REPLY, with a reference. */
struct standin_op *standin_op_claim(const struct standin_hdr *hdr, u32 request_type)
{
	struct standin_op *op;

	guard(spinlock)(&standin_lock);
	hash_for_each_possible(awaiting, op, link, hdr->handle[1]) {
		if (op->cookie == hdr->handle[1] && op->type == request_type &&
		    le32_to_cpu(hdr->payload_length) <= op->len) {
			hash_del(&op->link);
			return op;
		}
	}
	return NULL;
}

void standin_op_msg_done(struct standin_msg *msg)
{
	bool request = le32_to_cpu(msg->hdr.type) == msg->op->type;
	struct standin_op *op = msg->op;

	scoped_guard(spinlock, &standin_lock) {
		if (msg->status && (request || !op->status)) {
			op->status = msg->status;
			op->health = msg->health;
		}
		if (request) {
			op->sent = true;
			op->expiry = jiffies + op->lane->job->patience;
		} else {
			op->len = msg->len;
		}
		if ((msg->status || !request) && hash_hashed(&op->link)) {
			hash_del(&op->link);
			refcount_dec(&op->ref);
		}
	}
	op_put(op);
}

/* Gives up on answers that are late, or whose NI is going. */
void standin_ops_expire(void)
{
	struct standin_op *op;
	struct hlist_node *next;
	HLIST_HEAD(expired);
	int bucket;

	scoped_guard(spinlock, &standin_lock) {
		hash_for_each_safe(awaiting, bucket, next, op, link) {
			bool active = op->lane->job->ni->active;

			if (op->sent && (!active || time_is_before_jiffies(op->expiry))) {
				op->status = active ? -ETIME : -ESHUTDOWN;
				hash_del(&op->link);
				hlist_add_head(&op->link, &expired);
			}
		}
	}
	while (!hlist_empty(&expired)) {
		scoped_guard(spinlock, &standin_lock) {
			op = hlist_entry(expired.first, struct standin_op, link);
			hash_del(&op->link);
		}
		op_put(op);
	}
}

static u64 random_shape(struct rnd_state *random)
{
	u32 r = prandom_u32_state(random);
	u64 shape = r & 1 ? FIELD_PREP(SHAPE_OFFSET, r >> 20) : 0;

	if (!(r & 0x0e))
		shape |= FIELD_PREP(SHAPE_FRAGMENT, 512 + (r >> 8 & 0x7ff)) |
			 (r & 0x10 ? SHAPE_HOLES : 0);
	return shape;
}

/* Sizes are spread evenly over their powers of two, up to the job's size. */
static void randomise(struct request *rq, struct rnd_state *random)
{
	u32 r = prandom_u32_state(random);

	rq->size = prandom_u32_state(random) % ((rq->size >> (r >> 8) % 12) + 1);
	rq->get = r & 1;
	rq->ack = r & 2;
	rq->routed = !(r & 0x1c);
	rq->local |= random_shape(random);
	rq->remote |= random_shape(random);
	if (!(r & 0xe0))
		rq->remote |= FIELD_PREP(SHAPE_LIMIT, rq->size / 2 + 1);
}

static void issue(struct lane *lane, const struct request *rq, u64 number)
{
	struct standin_op *op = standin_zalloc(sizeof(*op));
	u64 seed = FIELD_PREP(SHAPE_SEED, rq->remote + number);
	struct job *job = lane->job;
	struct standin_msg *msg;

	refcount_set(&op->ref, 1);
	op->lane = lane;
	op->type = rq->get ? TYPE_GET : TYPE_PUT;
	op->len = rq->size;
	/* A GET's sink is always the whole descriptor. */
	op->buffer = standin_buffer_new((rq->local & ~(SHAPE_SEED | (rq->get ? SHAPE_HUGE : 0))) |
					seed, rq->size, rq->get);
	op->began = ktime_get();

	msg = standin_msg_new(job->ni, job->to, op->type);
	msg->op = op;
	msg->buffer = op->buffer;
	msg->len = rq->size;
	msg->routed = rq->routed;
	msg->greedy = job->greedy;
	msg->vmflush = job->vmflush;
	msg->hdr.dest_nid = cpu_to_le64(job->dest);
	msg->hdr.match_bits = cpu_to_le64((rq->remote & ~SHAPE_SEED) | seed);
	if (rq->get) {
		msg->hdr.get.portal = cpu_to_le32(job->portal);
		msg->hdr.get.sink_length = cpu_to_le32(rq->size);
	} else {
		msg->hdr.payload_length = cpu_to_le32(rq->size);
		msg->hdr.put.portal = cpu_to_le32(job->portal);
		msg->hdr.put.hdr_data = cpu_to_le64(number);
	}
	memset(msg->hdr.handle, 0xff, sizeof(msg->hdr.handle));
	if (rq->get || rq->ack) {
		guard(spinlock)(&standin_lock);
		/* A random start keeps a reloaded module from matching old answers. */
		last_cookie = (last_cookie ?: get_random_u64() >> 1) + 1;
		op->cookie = last_cookie;
		msg->hdr.handle[1] = op->cookie;
		hash_add(awaiting, &standin_op_get(op)->link, op->cookie);
	}
	if (op->buffer)
		standin_msg_send(msg);
	else
		standin_msg_fail(msg, -ENOMEM);
}

static void lane_next(struct lane *lane)
{
	struct job *job = lane->job;
	struct request rq = job->request;
	struct o2ib_ni *ni = job->ni;
	bool more, last = false;
	u64 number;

	scoped_guard(spinlock, &standin_lock) {
		number = job->issued;
		more = !job->stopped && ni->active && number < job->count &&
		       ktime_before(ktime_get(), job->deadline);
		job->issued += more;
		if (more && job->mix)
			randomise(&rq, &job->random);
		if (!more && job->running == 1)
			job->ended = ktime_get();
		if (!more)
			last = !--job->running;
	}
	if (more) {
		issue(lane, &rq, number);
	} else if (last) {
		wake_up_all(&job_done);
		kref_put(&job->ref, job_free);
		standin_ni_unuse(ni);
	}
}

static void lane_work(struct work_struct *work)
{
	lane_next(container_of(work, struct lane, work.work));
}

static void show(struct seq_buf *out, const struct job *job)
{
	seq_buf_printf(out, "{\"job\":%u,\"done\":%s,\"issued\":%llu,\"bytes\":%llu,",
		       job->id, job->running ? "false" : "true", job->issued, job->bytes);
	seq_buf_printf(out, "\"corrupt\":%llu,\"length\":%u,\"us\":%lld,\"outcomes\":[",
		       job->corrupt, job->last_len,
		       ktime_us_delta(job->running ? ktime_get() : job->ended, job->began));
	for (const struct outcome *o = job->outcomes; o < job->outcomes + MAX_OUTCOMES; o++)
		if (o->count)
			seq_buf_printf(out, "[%d,%d,%llu,%lld,%lld],", o->status, o->health,
				       o->count, o->min_us, o->max_us);
	standin_list_end(out);
	seq_buf_printf(out, "}");
}

static int report(u32 id, u32 ms, bool stop, struct seq_buf *out)
{
	struct job *job;
	bool forget;

	scoped_guard(spinlock, &standin_lock) {
		job = xa_load(&jobs, id);
		if (!job)
			return -ENOENT;
		kref_get(&job->ref);
		job->stopped |= stop;
	}
	wait_event_interruptible_timeout(job_done, !READ_ONCE(job->running), msecs_to_jiffies(ms));
	scoped_guard(spinlock, &standin_lock) {
		show(out, job);
		forget = !job->running && xa_erase(&jobs, id);
	}
	if (forget)
		kref_put(&job->ref, job_free);
	kref_put(&job->ref, job_free);
	return 0;
}

static int read_job(struct standin_cmd *cmd, struct job *job)
{
	int kind = match_string(kind_names, ARRAY_SIZE(kind_names),
				standin_arg(cmd, "op") ?: "put");
	u32 ms = standin_arg_int(cmd, "ms", 0);

	job->request = (struct request){
		.local = standin_arg_int(cmd, "local", 0),
		.remote = standin_arg_int(cmd, "remote", 0),
		.size = standin_arg_int(cmd, "size", 0),
		.get = kind == KIND_GET,
		.ack = standin_arg_int(cmd, "ack", 0),
		.routed = standin_arg_int(cmd, "routed", 0),
	};
	job->mix = kind == KIND_MIX;
	job->to = standin_arg_nid(cmd, "to", NID_ANY);
	job->dest = standin_arg_nid(cmd, "dest", job->to);
	job->portal = standin_arg_int(cmd, "portal", 1);
	job->greedy = standin_arg_int(cmd, "greedy", 0);
	job->vmflush = standin_arg_int(cmd, "vmflush", 0);
	job->workers = standin_arg_int(cmd, "workers", 0);
	job->patience = msecs_to_jiffies(standin_arg_int(cmd, "patience_ms",
							 o2ib_drv_timeout() * MSEC_PER_SEC));
	job->count = standin_arg_int(cmd, "count", ms ? -1 : 1);
	job->began = ktime_get();
	job->deadline = ms ? ktime_add_ms(job->began, ms) : KTIME_MAX;
	prandom_seed_state(&job->random, standin_arg_int(cmd, "seed", 1));
	if (kind < 0 || job->to == NID_ANY || job->request.size > 4 * STANDIN_MTU)
		return -EINVAL;
	return standin_args_bad(cmd) ? -EINVAL : 0;
}

int standin_cmd_send(struct standin_cmd *cmd)
{
	u64 from = standin_arg_nid(cmd, "from", NID_ANY);
	u32 wait_ms = standin_arg_int(cmd, "wait_ms", 0);
	u32 depth = standin_arg_int(cmd, "depth", 1);
	struct job *job;
	int err;
	u32 id;

	if (!depth || depth > MAX_DEPTH)
		return -EINVAL;
	job = kvzalloc(struct_size(job, lanes, depth), GFP_KERNEL);
	if (!job)
		return -ENOMEM;
	err = read_job(cmd, job);
	if (err)
		goto free;
	err = -ENETDOWN;
	job->ni = standin_ni_find(from);
	if (!job->ni)
		goto free;
	/* One reference for the table, one for the lanes. */
	kref_init(&job->ref);
	kref_get(&job->ref);
	job->running = depth;
	err = xa_alloc_cyclic(&jobs, &job->id, job, xa_limit_31b, &next_job, GFP_KERNEL);
	if (err < 0) {
		standin_ni_unuse(job->ni);
		goto free;
	}
	id = job->id;
	for (u32 i = 0; i < depth; i++) {
		job->lanes[i].job = job;
		INIT_DELAYED_WORK(&job->lanes[i].work, lane_work);
		lane_next(&job->lanes[i]);
	}
	return report(id, wait_ms, false, &cmd->out);
free:
	kvfree(job);
	return err;
}

int standin_cmd_wait(struct standin_cmd *cmd)
{
	u32 id = standin_arg_int(cmd, "job", 0);
	u32 ms = standin_arg_int(cmd, "ms", 0);
	bool stop = standin_arg_int(cmd, "stop", 0);

	return standin_args_bad(cmd) ? -EINVAL : report(id, ms, stop, &cmd->out);
}

void standin_jobs_exit(void)
{
	unsigned long id;
	struct job *job;

	xa_for_each(&jobs, id, job)
		kref_put(&job->ref, job_free);
	xa_destroy(&jobs);
}
