// SPDX-License-Identifier: GPL-2.0
/* Arriving messages: header checks, matching, and the policy that parks or drops them. */
#include <linux/delay.h>
#include <linux/slab.h>

#include "standin.h"

enum mode { MODE_ACCEPT, MODE_DELAY, MODE_HOLD, MODE_DROP, MODE_REFUSE, MODE_STALL };

static const char *const mode_names[] = { "accept", "delay", "hold", "drop", "refuse", "stall" };

struct policy {
	enum mode mode;
	u64 peer;
	u64 count;
	unsigned long delay;
};

struct arrival {
	struct list_head link;
	struct o2ib_ni *ni;
	struct standin_hdr hdr;
	void *rx;
	u64 from;
	bool rdma;
	bool held;
	unsigned long due;
};

static struct policy policy;
static LIST_HEAD(parked);

static void deliver_due(struct work_struct *work);
static DECLARE_DELAYED_WORK(delay_work, deliver_due);

static void discard(const struct arrival *a)
{
	o2ib_drv_recv(a->rx, NULL, &(struct o2ib_buf){}, le32_to_cpu(a->hdr.payload_length));
}

static void drop(const struct arrival *a)
{
	standin_count(COUNT_DROPPED, 1);
	discard(a);
}

static void receive(const struct arrival *a, struct standin_msg *msg, u32 wanted, u32 rlen)
{
	struct o2ib_buf buf = standin_buffer_view(msg->buffer, wanted);

	o2ib_drv_recv(a->rx, standin_msg_lend(msg), &buf, rlen);
}

static struct standin_msg *answer(struct o2ib_ni *ni, u64 peer, u32 type,
				  const struct standin_hdr *request)
{
	struct standin_msg *msg = standin_msg_new(ni, peer, type);

	msg->hdr.dest_nid = request->src_nid;
	memcpy(msg->hdr.handle, request->handle, sizeof(request->handle));
	return msg;
}

static void deliver_request(const struct arrival *a, bool put)
{
	u32 asked = le32_to_cpu(put ? a->hdr.payload_length : a->hdr.get.sink_length);
	u64 shape = le64_to_cpu(a->hdr.match_bits);
	u32 len = min3(asked, (u32)FIELD_GET(SHAPE_LIMIT, shape) - 1, (u32)STANDIN_MTU);
	struct standin_buffer *buffer = NULL;
	struct standin_msg *msg;

	if (!(shape & SHAPE_UNMATCHED))
		buffer = standin_buffer_new(shape, len, put);
	if (!buffer) {
		drop(a);
		return;
	}
	msg = answer(a->ni, a->from, TYPE_REPLY, &a->hdr);
	msg->buffer = buffer;
	msg->len = len;
	if (put) {
		msg->hdr = a->hdr;
		receive(a, msg, len, asked);
	} else if (a->rdma) {
		receive(a, msg, len, len);
	} else {
		discard(a);
		msg->hdr.payload_length = cpu_to_le32(len);
		standin_msg_send(msg);
	}
}

static void deliver_response(const struct arrival *a, bool ack)
{
	struct standin_op *op = standin_op_claim(&a->hdr, ack ? TYPE_PUT : TYPE_GET);
	u32 rlen = le32_to_cpu(a->hdr.payload_length);
	struct standin_msg *msg;

	if (!op) {
		drop(a);
		return;
	}
	msg = standin_msg_new(a->ni, a->from, TYPE_ACK);
	msg->hdr = a->hdr;
	msg->op = op;
	msg->buffer = ack ? NULL : standin_op_buffer(op);
	msg->len = ack ? le32_to_cpu(a->hdr.ack.mlength) : rlen;
	receive(a, msg, rlen, rlen);
}

static void deliver(const struct arrival *a)
{
	u32 type = le32_to_cpu(a->hdr.type);

	if (type == TYPE_PUT || type == TYPE_GET)
		deliver_request(a, type == TYPE_PUT);
	else
		deliver_response(a, type == TYPE_ACK);
}

/* The end of a message that serves a peer's request. */
void standin_receive_done(struct standin_msg *msg, bool intact)
{
	u32 type = le32_to_cpu(msg->hdr.type);
	struct standin_msg *ack;

	if (msg->status) {
		standin_count(COUNT_FAILED, 1);
		return;
	}
	if (type == TYPE_ACK)
		return;
	standin_count(COUNT_BYTES, msg->len);
	standin_count(type == TYPE_PUT ? COUNT_PUTS : COUNT_GETS, 1);
	if (type != TYPE_PUT || (msg->hdr.handle[0] & msg->hdr.handle[1]) == U64_MAX)
		return;
	ack = answer(msg->ni, msg->peer, TYPE_ACK, &msg->hdr);
	ack->hdr.match_bits = msg->hdr.match_bits;
	/* Wrong data is acknowledged as an impossible length, so the sender knows too. */
	ack->hdr.ack.mlength = cpu_to_le32(intact ? msg->len : U32_MAX);
	standin_msg_send(ack);
}

/* A parked message holds a use of its NI, so shutdown cannot begin with one left. */
static bool park(const struct arrival *arrival, const struct policy *p)
{
	struct arrival *a = standin_zalloc(sizeof(*a)), *other;

	*a = *arrival;
	a->held = p->mode == MODE_HOLD;
	a->due = jiffies + p->delay;

	guard(spinlock)(&standin_lock);
	if (!a->ni->active) {
		kfree(a);
		return false;
	}
	list_for_each_entry(other, &parked, link)
		WARN_ONCE(other->rx == a->rx, "standin: a parked receive was reused\n");
	a->ni->users++;
	list_add_tail(&a->link, &parked);
	standin_count(COUNT_PARKED, 1);
	if (!a->held)
		queue_delayed_work(standin_wq, &delay_work, p->delay);
	return true;
}

static void unpark(struct list_head *list, bool dropping)
{
	struct arrival *a, *next;

	list_for_each_entry_safe(a, next, list, link) {
		standin_count(COUNT_PARKED, -1);
		if (dropping)
			drop(a);
		else
			deliver(a);
		standin_ni_unuse(a->ni);
		kfree(a);
	}
}

static void deliver_due(struct work_struct *work)
{
	struct arrival *a, *next;
	LIST_HEAD(due);

	scoped_guard(spinlock, &standin_lock) {
		list_for_each_entry_safe(a, next, &parked, link) {
			long left = a->due - jiffies;

			if (a->held)
				continue;
			if (left > 0) {
				mod_delayed_work(standin_wq, &delay_work, left);
				break;
			}
			list_move_tail(&a->link, &due);
		}
	}
	unpark(&due, false);
}

static u64 take_parked(struct o2ib_ni *ni, u64 most, bool dropping)
{
	struct arrival *a, *next;
	LIST_HEAD(taken);
	u64 count = 0;

	scoped_guard(spinlock, &standin_lock) {
		list_for_each_entry_safe(a, next, &parked, link) {
			if (count < most && (!ni || a->ni == ni)) {
				list_move_tail(&a->link, &taken);
				count++;
			}
		}
	}
	unpark(&taken, dropping);
	return count;
}

void standin_parked_drop(struct o2ib_ni *ni)
{
	take_parked(ni, U64_MAX, true);
}

static bool header_is_bad(const struct arrival *a)
{
	u32 type = le32_to_cpu(a->hdr.type);
	u64 dest = le64_to_cpu(a->hdr.dest_nid);
	bool payload = type == TYPE_PUT || type == TYPE_REPLY;

	if (type > TYPE_REPLY || le32_to_cpu(a->hdr.payload_length) > (payload ? STANDIN_MTU : 0))
		return true;
	/* The sender should have gone direct, or a direct GET asks to be routed. */
	return dest != a->ni->nid &&
	       (dest >> 32 == a->ni->nid >> 32 || (a->rdma && type == TYPE_GET));
}

static struct policy policy_for(const struct arrival *a)
{
	u32 type = le32_to_cpu(a->hdr.type);

	if (header_is_bad(a))
		return (struct policy){ .mode = MODE_REFUSE };
	if (le64_to_cpu(a->hdr.dest_nid) != a->ni->nid)
		return (struct policy){ .mode = MODE_DROP };

	guard(spinlock)(&standin_lock);
	if ((type != TYPE_PUT && type != TYPE_GET) || !policy.count ||
	    (policy.peer != NID_ANY && policy.peer != a->from))
		return (struct policy){ .mode = MODE_ACCEPT };
	policy.count--;
	return policy;
}

int o2ib_shim_parse(struct o2ib_ni *ni, const u8 *hdr, u64 from, void *rx, bool rdma)
{
	struct arrival a = { .ni = ni, .rx = rx, .from = from, .rdma = rdma };
	struct policy p;

	standin_ni_check(ni);
	memcpy(&a.hdr, hdr, sizeof(a.hdr));
	standin_count(COUNT_RDMA_REQUESTS, rdma);
	p = policy_for(&a);
	switch (p.mode) {
	case MODE_REFUSE:
		standin_count(COUNT_REFUSED, 1);
		return -EPROTO;
	case MODE_STALL:
		msleep(jiffies_to_msecs(p.delay));
		fallthrough;
	case MODE_ACCEPT:
		deliver(&a);
		break;
	case MODE_DELAY:
	case MODE_HOLD:
		if (park(&a, &p))
			break;
		fallthrough;
	case MODE_DROP:
		drop(&a);
	}
	return 0;
}

int standin_cmd_policy(struct standin_cmd *cmd)
{
	int mode = match_string(mode_names, ARRAY_SIZE(mode_names), standin_arg(cmd, "mode") ?: "");
	struct policy p = {
		.mode = mode,
		.peer = standin_arg_nid(cmd, "peer", NID_ANY),
		.count = standin_arg_int(cmd, "count", -1),
		.delay = msecs_to_jiffies(standin_arg_int(cmd, "ms", 0)),
	};

	if (mode < 0 || standin_args_bad(cmd))
		return -EINVAL;
	guard(spinlock)(&standin_lock);
	policy = p;
	return 0;
}

int standin_cmd_release(struct standin_cmd *cmd)
{
	u64 most = standin_arg_int(cmd, "count", -1);
	bool dropping = standin_arg_int(cmd, "drop", 0);

	if (standin_args_bad(cmd))
		return -EINVAL;
	seq_buf_printf(&cmd->out, "{\"value\":%llu}", take_parked(NULL, most, dropping));
	return 0;
}

void standin_receive_exit(void)
{
	cancel_delayed_work_sync(&delay_work);
	WARN(!list_empty(&parked), "standin: a message was never received\n");
}
