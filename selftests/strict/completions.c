// SPDX-License-Identifier: GPL-2.0
/* Completions: announced from a hard interrupt, and with nothing in their undefined fields. */
#include <linux/random.h>

#include "strict.h"

static void interrupt(struct irq_work *work)
{
	struct strict_cq *cq = container_of(work, struct strict_cq, interrupt);
	struct ib_cq *ibcq = &cq->rxe.ibcq;

	if (cq->object.consumer && READ_ONCE(to_adapter(ibcq->device)->masked))
		return;
	if (!atomic_xchg(&cq->pending, 0))
		return;
	if (cq->object.consumer && in_hardirq())
		strict_count(ibcq->device, COUNT_INTERRUPTS);
	ibcq->comp_handler(ibcq, ibcq->cq_context);
}

/* Masking stands for a consumer that is slow to poll. */
void strict_mask(struct strict_adapter *adapter, bool masked)
{
	struct strict_object *object;

	if (!xchg(&adapter->masked, masked) || masked)
		return;
	guard(spinlock_irqsave)(&adapter->lock);
	strict_for_each(object, adapter, KIND_CQ)
		irq_work_queue(&container_of(object, struct strict_cq, object)->interrupt);
}

void strict_cq_init(struct strict_cq *cq)
{
	cq->interrupt = IRQ_WORK_INIT_HARD(interrupt);
}

static enum strict_queue queue_of(const struct ib_wc *success)
{
	return success->opcode & IB_WC_RECV ? QUEUE_RECEIVE : QUEUE_SEND;
}

/* From now on the queue pair's successes are polled as flushes, even those that are waiting. */
void strict_forget_successes(struct ib_qp *qp)
{
	for (int queue = 0; queue < QUEUE_COUNT; queue++)
		WRITE_ONCE(to_strict_qp(qp)->forgets[queue], true);
}

/* A receive that fails its queue pair here has taken effect, but is not acknowledged. */
static void fail_if_due(struct ib_wc *success)
{
	enum strict_queue queue = queue_of(success);

	if (atomic_dec_if_positive(&to_adapter(success->qp->device)->fail_at[queue]))
		return;
	rxe_qp_error(to_rqp(success->qp));
	if (queue == QUEUE_SEND) {
		/* The same acknowledgement may complete later sends too. */
		WRITE_ONCE(to_strict_qp(success->qp)->forgets[queue], true);
	} else {
		strict_count(success->qp->device, COUNT_FORGOTTEN);
		success->status = IB_WC_WR_FLUSH_ERR;
	}
}

static void announce_retries_exceeded(struct ib_qp *qp)
{
	struct ib_event event = {
		.device = qp->device,
		.element.qp = qp,
		.event = strict_profile->retry_event,
	};

	if (!event.event)
		return;
	rxe_qp_error(to_rqp(qp));
	if (strict_profile->stop_drops_successes)
		strict_forget_successes(qp);
	qp->event_handler(&event, qp->qp_context);
}

/* Soft-RoCE never hears that a queue is armed, so it calls no handler itself. */
int strict_cq_post(struct rxe_cq *rxe, struct rxe_cqe *cqe, int solicited)
{
	struct strict_cq *cq = to_strict_cq(&rxe->ibcq);
	u64 lost_id = READ_ONCE(to_adapter(rxe->ibcq.device)->lost_id);
	int err;

	if (cq->object.consumer && lost_id && cqe->ibwc.wr_id == lost_id &&
	    cqe->ibwc.status == IB_WC_SUCCESS && !(cqe->ibwc.opcode & IB_WC_RECV)) {
		strict_count(rxe->ibcq.device, COUNT_LOST);
		strict_sends_retire(cqe->ibwc.qp);
		return 0;
	}
	if (cq->object.consumer && cqe->ibwc.status == IB_WC_SUCCESS)
		fail_if_due(&cqe->ibwc);
	if (cq->object.consumer && cqe->ibwc.status == IB_WC_RETRY_EXC_ERR)
		announce_retries_exceeded(cqe->ibwc.qp);
	if (cq->object.consumer && cqe->ibwc.status != IB_WC_SUCCESS &&
	    READ_ONCE(to_adapter(rxe->ibcq.device)->late_flushes)) {
		WRITE_ONCE(to_strict_qp(cqe->ibwc.qp)->flush_due, true);
		return 0;
	}
	err = rxe_cq_post(rxe, cqe, solicited);
	if (!err && atomic_xchg(&cq->armed, 0)) {
		atomic_set(&cq->pending, 1);
		irq_work_queue(&cq->interrupt);
	}
	return err;
}

static int req_notify_cq(struct ib_cq *ibcq, enum ib_cq_notify_flags flags)
{
	struct strict_cq *cq = to_strict_cq(ibcq);
	int err = cq->object.consumer ? strict_enter(ibcq->device, VERB_REQ_NOTIFY_CQ) : 0;

	if (err)
		return err;
	atomic_xchg(&cq->armed, 1);
	return strict_rxe.req_notify_cq(ibcq, flags & ~IB_CQ_SOLICITED_MASK);
}

/* Discards the completions of a queue pair that is being destroyed, as adapters' drivers do. */
void strict_cq_forget(struct ib_cq *ibcq, struct ib_qp *qp)
{
	struct rxe_cq *cq = to_rcq(ibcq);
	struct rxe_queue *queue = cq->queue;
	u32 index, end;

	guard(spinlock_irqsave)(&cq->cq_lock);
	index = queue_get_consumer(queue, QUEUE_TYPE_TO_CLIENT);
	end = queue_get_producer(queue, QUEUE_TYPE_TO_CLIENT);
	for (; index != end; index = queue_next_index(queue, index)) {
		struct rxe_cqe *cqe = queue_addr_from_index(queue, index);

		if (cqe->ibwc.qp == qp)
			cqe->ibwc.qp = NULL;
	}
}

/* Turns a success that its queue pair has forgotten into a flush. Returns whether to report it. */
static bool recall(struct ib_wc *wc)
{
	bool drops = strict_profile->stop_drops_successes;

	if (wc->status != IB_WC_SUCCESS) {
		if (drops)
			strict_forget_successes(wc->qp);
		return true;
	}
	if (!READ_ONCE(to_strict_qp(wc->qp)->forgets[queue_of(wc)]))
		return true;
	strict_count(wc->qp->device, COUNT_FORGOTTEN);
	/* Such a driver flushes only the queue pair's own queues. */
	if (drops && wc->qp->srq && queue_of(wc) == QUEUE_RECEIVE)
		return false;
	wc->status = IB_WC_WR_FLUSH_ERR;
	return true;
}

static void scramble(struct ib_wc *wc)
{
	struct ib_wc defined = *wc;

	get_random_bytes(wc, sizeof(*wc));
	wc->wr_id = defined.wr_id;
	wc->status = defined.status;
	wc->qp = defined.qp;
	/* Often a real opcode, which misleads more than nonsense does. */
	if (wc->byte_len & 1)
		wc->opcode = wc->byte_len & 2 ? IB_WC_RECV : IB_WC_SEND;
	strict_count(wc->qp->device, COUNT_SCRAMBLED);
}

static int poll_cq(struct ib_cq *cq, int wanted, struct ib_wc *wcs)
{
	int count = 0, err;

	if (!to_strict_cq(cq)->object.consumer)
		return strict_rxe.poll_cq(cq, wanted, wcs);
	err = strict_enter(cq->device, VERB_POLL_CQ);
	if (err)
		return err;

	if (READ_ONCE(to_strict_cq(cq)->dangling))
		strict_warn("a poll follows a completion's pointer to a destroyed queue pair");

	guard(rcu)();
	while (count < wanted) {
		struct ib_wc *wc = wcs + count;
		int asked = wanted - count, got = strict_rxe.poll_cq(cq, asked, wc);

		for (int i = 0; i < got; i++, wc++) {
			if (!wc->qp || !recall(wc))
				continue;
			if (wc->status != IB_WC_SUCCESS)
				scramble(wc);
			else if (queue_of(wc) == QUEUE_SEND)
				strict_sends_retire(wc->qp);
			wcs[count++] = *wc;
		}
		if (got < asked)
			break;
	}
	return count;
}

void strict_completions_ops(struct ib_device_ops *ops)
{
	ops->poll_cq = poll_cq;
	ops->req_notify_cq = req_notify_cq;
}
