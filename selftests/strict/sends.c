// SPDX-License-Identifier: GPL-2.0
/*
 * Posting, and running a send queue as hardware does. A slot is free only once
 * a completion at or behind it has been polled. Registrations and
 * invalidations are done once, and do not wait for the requests before them.
 */
#include <linux/sched/mm.h>

#include "strict.h"

static void occupy(struct strict_qp *qp, const struct ib_send_wr *wr)
{
	struct strict_slot *slot = &qp->slots[(qp->first + qp->used++) % qp->size];
	struct ib_device *device = qp->rxe.ibqp.device;
	atomic64_t *peak = &to_adapter(device)->counts[COUNT_PEAK_WRITE_BYTES];
	s64 seen = atomic64_read(peak);

	slot->signalled = wr->send_flags & IB_SEND_SIGNALED ||
			  qp->rxe.sq_sig_type == IB_SIGNAL_ALL_WR;
	slot->write_bytes = 0;
	if (wr->opcode == IB_WR_REG_MR)
		strict_count(device, COUNT_REGISTRATIONS);
	if (wr->opcode == IB_WR_LOCAL_INV)
		strict_count(device, COUNT_INVALIDATIONS);
	if (wr->opcode == IB_WR_LOCAL_INV && slot->signalled && wr->next &&
	    wr->next->opcode == IB_WR_SEND)
		strict_count(device, COUNT_FENCED_SENDS);
	if (wr->opcode != IB_WR_RDMA_WRITE)
		return;

	strict_count(device, COUNT_WRITES);
	if (!slot->signalled)
		strict_count(device, COUNT_UNSIGNALLED_WRITES);
	for (int i = 0; i < wr->num_sge; i++)
		slot->write_bytes += wr->sg_list[i].length;
	qp->write_bytes += slot->write_bytes;
	while (seen < qp->write_bytes && !atomic64_try_cmpxchg(peak, &seen, qp->write_bytes))
		;
}

/* Frees the slots that one successful completion stands for. */
void strict_sends_retire(struct ib_qp *ibqp)
{
	struct strict_qp *qp = to_strict_qp(ibqp);
	bool signalled = false;

	guard(spinlock_irqsave)(&qp->lock);
	while (qp->used && !signalled) {
		signalled = qp->slots[qp->first].signalled;
		qp->write_bytes -= qp->slots[qp->first].write_bytes;
		qp->first = (qp->first + 1) % qp->size;
		qp->used--;
	}
}

static bool changes_keys_at_post(struct rxe_qp *qp)
{
	return strict_profile->keys_change_at_post && to_strict_qp(&qp->ibqp)->object.consumer;
}

/* Carries out a chain's registrations and invalidations, even if the queue pair has failed. */
static int change_keys(struct rxe_qp *qp, const struct ib_send_wr *wr)
{
	int err = 0;

	for (; wr && !err; wr = wr->next) {
		if (wr->opcode == IB_WR_LOCAL_INV) {
			err = rxe_invalidate_mr(qp, wr->ex.invalidate_rkey);
		} else if (wr->opcode == IB_WR_REG_MR) {
			struct rxe_send_wqe request = { .wr.wr.reg = {
				.mr = reg_wr(wr)->mr,
				.key = reg_wr(wr)->key,
				.access = reg_wr(wr)->access,
			} };

			err = rxe_reg_fast_mr(qp, &request);
		}
	}
	return err;
}

static int post_send(struct ib_qp *ibqp, const struct ib_send_wr *first,
		     const struct ib_send_wr **bad)
{
	struct strict_qp *qp = to_strict_qp(ibqp);
	const struct ib_send_wr *wr;
	u32 count = 0;
	int err;

	if (!qp->object.consumer)
		return strict_rxe.post_send(ibqp, first, bad);
	*bad = first;
	err = strict_enter(ibqp->device, VERB_POST_SEND);
	if (!err && changes_keys_at_post(&qp->rxe))
		err = change_keys(&qp->rxe, first);
	if (err)
		return err;

	guard(spinlock_irqsave)(&qp->lock);
	/* Whatever follows is flushed, and a failed completion does not say which queue's it is. */
	if (qp_state(&qp->rxe) == IB_QPS_ERR)
		return strict_rxe.post_send(ibqp, first, bad);
	for (wr = first; wr; wr = wr->next)
		count++;
	if (count > qp->size - qp->used) {
		strict_warn("%u requests overflow a send queue with %u of %u slots in use",
			    count, qp->used, qp->size);
		return -ENOMEM;
	}
	err = strict_rxe.post_send(ibqp, first, bad);
	for (wr = first; wr != (err ? *bad : NULL); wr = wr->next)
		occupy(qp, wr);
	return err;
}

static int post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	int err = to_strict_qp(qp)->object.consumer ? strict_enter(qp->device, VERB_POST_RECV) : 0;

	*bad = wr;
	return err ?: strict_rxe.post_recv(qp, wr, bad);
}

static int post_srq_recv(struct ib_srq *srq, const struct ib_recv_wr *wr,
			 const struct ib_recv_wr **bad)
{
	*bad = wr;
	return strict_enter(srq->device, VERB_POST_SRQ_RECV) ?:
	       strict_rxe.post_srq_recv(srq, wr, bad);
}

void strict_sends_ops(struct ib_device_ops *ops)
{
	ops->post_send = post_send;
	ops->post_recv = post_recv;
	ops->post_srq_recv = post_srq_recv;
}

/* The request that the sender will carry out next, if there is one. */
static struct rxe_send_wqe *next_request(struct rxe_qp *qp)
{
	struct rxe_queue *queue = qp->sq.queue;

	if (qp->req.wqe_index == queue_get_producer(queue, QUEUE_TYPE_FROM_CLIENT))
		return NULL;
	return queue_addr_from_index(queue, qp->req.wqe_index);
}

/* A retransmission passes over the requests that are done, and soft-RoCE would do them again. */
static bool is_replay(struct rxe_qp *qp, struct rxe_send_wqe *request)
{
	if (!request || request->state != wqe_state_done)
		return false;
	strict_count(qp->ibqp.device, COUNT_REPLAYS_SKIPPED);
	return true;
}

int strict_reg_fast_mr(struct rxe_qp *qp, struct rxe_send_wqe *request)
{
	if (is_replay(qp, request) || changes_keys_at_post(qp))
		return 0;
	return rxe_reg_fast_mr(qp, request);
}

int strict_invalidate_mr(struct rxe_qp *qp, u32 key)
{
	if (is_replay(qp, next_request(qp)) || changes_keys_at_post(qp))
		return 0;
	return rxe_invalidate_mr(qp, key);
}

/* Soft-RoCE would hold these until all before them are acknowledged. It reports any that fail. */
static void invalidate_at_once(struct rxe_qp *qp)
{
	struct rxe_send_wqe *request;

	while ((request = next_request(qp)) && request->wr.opcode == IB_WR_LOCAL_INV &&
	       !strict_invalidate_mr(qp, request->wr.ex.invalidate_rkey)) {
		request->state = wqe_state_done;
		request->status = IB_WC_SUCCESS;
		qp->req.wqe_index = queue_next_index(qp->sq.queue, qp->req.wqe_index);
	}
}

/* One step of a queue pair's send task, which goes on while this returns 0. */
int strict_sender(struct rxe_qp *qp)
{
	if (!to_strict_qp(&qp->ibqp)->object.consumer || !qp->valid || qp_state(qp) != IB_QPS_RTS)
		return rxe_sender(qp);
	if (READ_ONCE(to_adapter(qp->ibqp.device)->stalled))
		return rxe_completer(qp);
	if (!strict_profile->keys_change_at_post && !qp->req.need_retry)
		invalidate_at_once(qp);
	return rxe_sender(qp);
}

/* Soft-RoCE stops a queue pair if it has no memory for a packet. Hardware needs none. */
struct sk_buff *strict_init_packet(struct rxe_dev *rxe, struct rxe_av *av, u32 length,
				   struct rxe_pkt_info *packet)
{
	unsigned int saved = memalloc_noreclaim_save();
	struct sk_buff *skb = rxe_init_packet(rxe, av, length, packet);

	memalloc_noreclaim_restore(saved);
	return skb;
}

/* The consumer's present queue pairs die in the middle of their next message of several packets. */
void strict_cut(struct strict_adapter *adapter)
{
	struct strict_object *object;

	guard(spinlock_irqsave)(&adapter->lock);
	strict_for_each(object, adapter, KIND_QP)
		WRITE_ONCE(container_of(object, struct strict_qp, object)->cut, true);
}

/* Sends a request's packet, unless the queue pair is cut. Stalls after the SENDs that were allowed. */
int strict_xmit_packet(struct rxe_qp *qp, struct rxe_pkt_info *packet, struct sk_buff *skb)
{
	struct strict_adapter *adapter = to_adapter(qp->ibqp.device);
	struct strict_qp *strict = to_strict_qp(&qp->ibqp);
	bool ends_send = packet->mask & RXE_SEND_MASK && packet->mask & RXE_END_MASK;

	if (READ_ONCE(strict->cut) && !(packet->mask & RXE_START_MASK)) {
		kfree_skb(skb);
		return 0;
	}
	if (strict->object.consumer && ends_send && !atomic_dec_if_positive(&adapter->sends_left)) {
		WRITE_ONCE(adapter->stalled, true);
		strict_count(qp->ibqp.device, COUNT_STALLS);
	}
	return rxe_xmit_packet(qp, packet, skb);
}

/* A stalled adapter still receives and acknowledges. */
void strict_stall(struct strict_adapter *adapter, bool stalled)
{
	struct strict_object *object;

	if (!xchg(&adapter->stalled, stalled) || stalled)
		return;
	guard(spinlock_irqsave)(&adapter->lock);
	strict_for_each(object, adapter, KIND_QP)
		rxe_sched_task(&to_rqp(object->verbs)->send_task);
}
