// SPDX-License-Identifier: GPL-2.0
/*
 * Messages: peer credits, sending and finalising.
 *
 * The driver is lent a number dressed as a pointer, never the message itself,
 * so that a second finalisation is caught rather than corrupting memory.
 */
#include <linux/sched.h>
#include <linux/slab.h>
#include <linux/xarray.h>

#include "standin.h"

#define ID_SHIFT 4
#define LARGEST_IMMEDIATE 3976

/* A thread inside finish(), and the work that nested calls left for it. */
struct finaliser {
	struct list_head link;
	struct list_head queue;
	struct task_struct *task;
};

static DEFINE_XARRAY_ALLOC1(lent);
static u32 next_id;
static LIST_HEAD(finalisers);

static unsigned long id_of(const struct o2ib_msg *handle)
{
	return (unsigned long)handle >> ID_SHIFT;
}

static struct standin_msg *lookup(const struct o2ib_msg *handle)
{
	struct standin_msg *msg = xa_load(&lent, id_of(handle));

	standin_needs_thread();
	WARN(!msg, "standin: message %lu was used after being finalised\n", id_of(handle));
	return msg;
}

struct standin_msg *standin_msg_new(struct o2ib_ni *ni, u64 peer, u32 type)
{
	struct standin_msg *msg = standin_zalloc(sizeof(*msg));

	kref_get(&ni->ref);
	msg->ni = ni;
	msg->peer = peer;
	msg->started = jiffies;
	msg->hdr.type = cpu_to_le32(type);
	msg->hdr.src_nid = cpu_to_le64(ni->nid);
	msg->hdr.dest_nid = cpu_to_le64(peer);
	return msg;
}

/* From here the driver owes one finalisation. */
struct o2ib_msg *standin_msg_lend(struct standin_msg *msg)
{
	msg->started = jiffies;
	msg->timeout = o2ib_drv_timeout();
	atomic_inc(&msg->ni->owed);
	standin_count(COUNT_OWED, 1);
	WARN_ON(xa_alloc_cyclic(&lent, &msg->id, msg, xa_limit_31b, &next_id, STANDIN_GFP) < 0);
	return (struct o2ib_msg *)((unsigned long)msg->id << ID_SHIFT);
}

static void transmit(struct standin_msg *msg)
{
	struct o2ib_send send = {
		.target = msg->peer,
		.routed = msg->routed,
		.vmflush = msg->vmflush,
	};
	bool get = le32_to_cpu(msg->hdr.type) == TYPE_GET;
	struct o2ib_ni *ni = msg->ni;
	struct o2ib_msg *handle;
	int err;

	/* A use of its own, as the message may be finalised before the call returns. */
	if (!standin_ni_use(ni)) {
		standin_msg_fail(msg, -ESHUTDOWN);
		return;
	}
	memcpy(send.hdr, &msg->hdr, sizeof(send.hdr));
	if (!get || !msg->routed)
		send.buf = standin_buffer_view(msg->buffer, msg->len);
	handle = standin_msg_lend(msg);
	err = o2ib_drv_send(ni->data, handle, &send);
	if (err)
		o2ib_shim_finalize(handle, err, O2IB_HEALTH_LOCAL_ERROR);
	standin_ni_unuse(ni);
}

static struct standin_peer *find_peer(struct o2ib_ni *ni, u64 nid)
{
	struct standin_peer *peer;

	hash_for_each_possible(ni->peers, peer, link, nid)
		if (peer->nid == nid)
			return peer;
	peer = kzalloc(sizeof(*peer), GFP_ATOMIC);
	if (peer) {
		INIT_LIST_HEAD(&peer->waiting);
		peer->nid = nid;
		peer->credits = ni->tunables.peer_credits;
		hash_add(ni->peers, &peer->link, nid);
	}
	return peer;
}

void standin_msg_send(struct standin_msg *msg)
{
	msg->outgoing = standin_ni_use(msg->ni);
	if (msg->outgoing && !msg->greedy) {
		guard(spinlock)(&standin_lock);
		msg->credit = find_peer(msg->ni, msg->peer);
		if (msg->credit && msg->credit->credits-- <= 0) {
			list_add_tail(&msg->link, &msg->credit->waiting);
			return;
		}
	}
	transmit(msg);
}

static void return_credit(struct standin_peer *peer)
{
	struct standin_msg *next;

	scoped_guard(spinlock, &standin_lock) {
		peer->credits++;
		next = list_first_entry_or_null(&peer->waiting, struct standin_msg, link);
		if (next)
			list_del(&next->link);
	}
	if (next)
		transmit(next);
}

static void retire(struct standin_msg *msg)
{
	bool intact = true;

	if (msg->buffer && !msg->op)
		intact = standin_buffer_finish(msg->buffer, !msg->status, msg->len);
	standin_record(msg, intact);
	if (msg->credit)
		return_credit(msg->credit);
	if (msg->op)
		standin_op_msg_done(msg);
	else
		standin_receive_done(msg, intact);
	if (msg->outgoing)
		standin_ni_unuse(msg->ni);
	standin_ni_put(msg->ni);
	kfree(msg);
}

/* Retiring can send, and sending can finalise. Like LNet, turn that into a loop. */
static void finish(struct standin_msg *msg)
{
	struct finaliser self = { .task = current, .queue = LIST_HEAD_INIT(self.queue) };
	struct finaliser *outer;

	scoped_guard(spinlock, &standin_lock) {
		list_for_each_entry(outer, &finalisers, link) {
			if (outer->task == current) {
				list_add_tail(&msg->link, &outer->queue);
				return;
			}
		}
		list_add(&self.link, &finalisers);
	}
	retire(msg);
	while (!list_empty(&self.queue)) {
		msg = list_first_entry(&self.queue, struct standin_msg, link);
		list_del(&msg->link);
		retire(msg);
	}
	spin_lock(&standin_lock);
	list_del(&self.link);
	spin_unlock(&standin_lock);
}

/* Ends a message that the driver never saw. */
void standin_msg_fail(struct standin_msg *msg, int status)
{
	msg->status = status;
	finish(msg);
}

/* Whether LNet would lower the health of the local NI. */
static bool blames_us(enum o2ib_health health)
{
	return (health >= O2IB_HEALTH_LOCAL_INTERRUPT && health <= O2IB_HEALTH_LOCAL_TIMEOUT) ||
	       health == O2IB_HEALTH_NETWORK_TIMEOUT;
}

/* A bulk buffer is unlinked by its second event, so a failed GET alone leaves it held. */
static bool leaves_buffer_held(const struct standin_msg *msg)
{
	return le32_to_cpu(msg->hdr.type) == TYPE_GET && msg->op && !msg->routed &&
	       msg->len > LARGEST_IMMEDIATE && !msg->reply_asked;
}

void o2ib_shim_finalize(struct o2ib_msg *handle, int status, enum o2ib_health health)
{
	struct standin_msg *msg;

	standin_needs_thread();
	if (!handle)
		return;
	msg = xa_erase(&lent, id_of(handle));
	if (WARN(!msg, "standin: message %lu was finalised twice\n", id_of(handle)))
		return;
	WARN(status > 0 || (!status && health != O2IB_HEALTH_OK),
	     "standin: finalised with status %d and health %d\n", status, health);
	WARN(msg->after && xa_load(&lent, msg->after),
	     "standin: a reply was finalised before its GET\n");
	WARN(status && leaves_buffer_held(msg), "standin: a bulk GET failed without a reply\n");
	standin_count(COUNT_LOCAL_FAULTS, blames_us(health));
	msg->status = status;
	msg->health = health;
	atomic_dec(&msg->ni->owed);
	standin_count(COUNT_OWED, -1);
	finish(msg);
}

struct o2ib_msg *o2ib_shim_create_reply(struct o2ib_ni *ni, struct o2ib_msg *handle)
{
	struct standin_msg *get = lookup(handle), *reply;

	if (!get || WARN(get->reply_asked, "standin: a GET was given two replies\n"))
		return NULL;
	get->reply_asked = true;
	if (standin_inject_no_reply())
		return NULL;
	if (WARN(le32_to_cpu(get->hdr.type) != TYPE_GET || !get->op || get->routed,
		 "standin: a reply was made for what is not a direct GET\n"))
		return NULL;
	reply = standin_msg_new(ni, get->peer, TYPE_REPLY);
	reply->op = standin_op_get(get->op);
	reply->after = get->id;
	/* As in LNet, the whole sink counts unless the driver says otherwise. */
	reply->len = get->len;
	return standin_msg_lend(reply);
}

void o2ib_shim_set_reply_len(struct o2ib_ni *ni, struct o2ib_msg *handle, u32 len)
{
	struct standin_msg *reply = lookup(handle);

	if (reply && !WARN(!reply->after || len > reply->len, "standin: bad reply length\n"))
		reply->len = len;
}

/* Connecting, waiting for credit and a PUT's two legs may each take a timeout. */
void standin_msgs_check(void)
{
	int timeout = o2ib_drv_timeout();
	struct standin_msg *msg;
	unsigned long id;

	xa_lock(&lent);
	xa_for_each(&lent, id, msg) {
		unsigned long limit = (4UL * max(timeout, msg->timeout) + 60) * HZ;

		if (!msg->overdue && time_is_before_jiffies(msg->started + limit)) {
			msg->overdue = true;
			WARN_ONCE(1, "standin: message %lu for " NID_FMT " was never finalised\n",
				  id, NID_ARG(msg->peer));
		}
	}
	xa_unlock(&lent);
}
