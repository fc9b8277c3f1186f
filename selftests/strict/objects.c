// SPDX-License-Identifier: GPL-2.0
/* Creating and destroying domains and queues, and keeping lists of the consumer's. */
#include "strict.h"

/* Codes of the ACK timeout under OpenSM's defaults, and of the longest RNR timer, 655 ms. */
#define INFINIBAND_ACK_TIMEOUT	19
#define LONGEST_RNR_TIMER	0

/* Begins a creation. The core names the creator before it calls us. */
static int begin(struct ib_device *device, struct strict_object *object,
		 const struct rdma_restrack_entry *res, enum strict_verb verb)
{
	object->consumer = res->kern_name && strcmp(res->kern_name, "ib_core");
	return object->consumer ? strict_enter(device, verb) : 0;
}

static void enlist(struct ib_device *device, struct strict_object *object, enum strict_kind kind,
		   void *verbs)
{
	struct strict_adapter *adapter = to_adapter(device);

	object->verbs = verbs;
	guard(spinlock_irqsave)(&adapter->lock);
	if (object->consumer)
		list_add_tail(&object->link, &adapter->objects[kind]);
}

/* Begins a destruction. Unless it fails, no injected event reaches the object afterwards. */
static int delist(struct ib_device *device, struct strict_object *object, enum strict_verb verb)
{
	int err;

	if (!object->consumer)
		return 0;
	err = strict_enter(device, verb);
	if (err)
		return err;
	guard(spinlock_irqsave)(&to_adapter(device)->lock);
	list_del(&object->link);
	return 0;
}

static int alloc_pd(struct ib_pd *pd, struct ib_udata *udata)
{
	struct strict_object *object = &to_strict_pd(pd)->object;
	int err = begin(pd->device, object, &pd->res, VERB_ALLOC_PD) ?:
		  strict_rxe.alloc_pd(pd, udata);

	if (!err)
		enlist(pd->device, object, KIND_PD, pd);
	return err;
}

static int dealloc_pd(struct ib_pd *pd, struct ib_udata *udata)
{
	struct strict_object *object = &to_strict_pd(pd)->object;

	if (object->consumer && !strict_profile->regions_hold_pd)
		strict_regions_drop(pd);
	/* The core does not check, and soft-RoCE would wait and then free it. */
	if (object->consumer && atomic_read(&pd->usecnt))
		return -EBUSY;
	return delist(pd->device, object, VERB_DEALLOC_PD) ?: strict_rxe.dealloc_pd(pd, udata);
}

static int create_cq(struct ib_cq *ibcq, const struct ib_cq_init_attr *attr,
		     struct uverbs_attr_bundle *attrs)
{
	struct strict_cq *cq = to_strict_cq(ibcq);
	int err = begin(ibcq->device, &cq->object, &ibcq->res, VERB_CREATE_CQ) ?:
		  strict_rxe.create_cq(ibcq, attr, attrs);

	if (err)
		return err;
	strict_cq_init(cq);
	enlist(ibcq->device, &cq->object, KIND_CQ, ibcq);
	return 0;
}

static int destroy_cq(struct ib_cq *ibcq, struct ib_udata *udata)
{
	struct strict_cq *cq = to_strict_cq(ibcq);
	int err = delist(ibcq->device, &cq->object, VERB_DESTROY_CQ);

	if (err)
		return err;
	irq_work_sync(&cq->interrupt);
	return strict_rxe.destroy_cq(ibcq, udata);
}

static int create_srq(struct ib_srq *srq, struct ib_srq_init_attr *init, struct ib_udata *udata)
{
	struct strict_object *object = &to_strict_srq(srq)->object;
	int err;

	if (!strict_profile->max_srq_wr)
		return -EOPNOTSUPP;
	object->consumer = !udata;
	err = object->consumer ? strict_enter(srq->device, VERB_CREATE_SRQ) : 0;
	err = err ?: strict_rxe.create_srq(srq, init, udata);
	if (!err)
		enlist(srq->device, object, KIND_SRQ, srq);
	return err;
}

static int modify_srq(struct ib_srq *srq, struct ib_srq_attr *attr, enum ib_srq_attr_mask mask,
		      struct ib_udata *udata)
{
	return strict_enter(srq->device, VERB_MODIFY_SRQ) ?:
	       strict_rxe.modify_srq(srq, attr, mask, udata);
}

static int destroy_srq(struct ib_srq *srq, struct ib_udata *udata)
{
	return delist(srq->device, &to_strict_srq(srq)->object, VERB_DESTROY_SRQ) ?:
	       strict_rxe.destroy_srq(srq, udata);
}

static void all_but_last_wqe(struct ib_event *event, void *context)
{
	if (event->event != IB_EVENT_QP_LAST_WQE_REACHED)
		to_strict_qp(event->element.qp)->event_handler(event, context);
}

static int create_qp(struct ib_qp *ibqp, struct ib_qp_init_attr *init, struct ib_udata *udata)
{
	struct strict_qp *qp = to_strict_qp(ibqp);
	int err = begin(ibqp->device, &qp->object, &ibqp->res, VERB_CREATE_QP);

	if (err)
		return err;
	if (!strict_profile_fits(&init->cap))
		return -ENOMEM;
	spin_lock_init(&qp->lock);
	qp->size = init->cap.max_send_wr;
	err = strict_rxe.create_qp(ibqp, init, udata);
	if (err || !qp->object.consumer)
		return err;
	qp->slots = kvcalloc(qp->size, sizeof(*qp->slots), GFP_KERNEL);
	if (!qp->slots) {
		strict_rxe.destroy_qp(ibqp, udata);
		return -ENOMEM;
	}
	if (strict_profile->no_last_wqe) {
		qp->event_handler = ibqp->event_handler;
		ibqp->event_handler = all_but_last_wqe;
	}
	/* Soft-RoCE has rounded it up, which not every adapter does. */
	init->cap.max_send_wr = qp->size;
	enlist(ibqp->device, &qp->object, KIND_QP, ibqp);
	return 0;
}

static int modify_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int mask, struct ib_udata *udata)
{
	enum ib_qp_state next = mask & IB_QP_STATE ? attr->qp_state : IB_QPS_RESET;
	int err;

	if (!to_strict_qp(qp)->object.consumer)
		return strict_rxe.modify_qp(qp, attr, mask, udata);
	err = strict_enter(qp->device, VERB_MODIFY_QP);
	if (err)
		return err;
	if (next == IB_QPS_RTR && qp->srq && strict_profile->broken_srq) {
		strict_warn("the doorbell of a queue pair with a shared receive queue is null");
		return -EFAULT;
	}
	if (strict_profile->infiniband_timers && mask & IB_QP_STATE) {
		attr->timeout = INFINIBAND_ACK_TIMEOUT;
		attr->min_rnr_timer = LONGEST_RNR_TIMER;
	}
	err = strict_rxe.modify_qp(qp, attr, mask, udata);
	if (!err && next == IB_QPS_ERR && strict_profile->stop_drops_successes)
		strict_forget_successes(qp);
	return err;
}

static int destroy_qp(struct ib_qp *ibqp, struct ib_udata *udata)
{
	struct strict_qp *qp = to_strict_qp(ibqp);
	int err = delist(ibqp->device, &qp->object, VERB_DESTROY_QP) ?:
		  strict_rxe.destroy_qp(ibqp, udata);

	if (err || !qp->object.consumer)
		return err;
	if (READ_ONCE(qp->flush_due) && strict_profile->stale_completions)
		WRITE_ONCE(to_strict_cq(ibqp->send_cq)->dangling, true);
	strict_cq_forget(ibqp->send_cq, ibqp);
	strict_cq_forget(ibqp->recv_cq, ibqp);
	/* A poll on another CPU may have taken one of its completions already. */
	synchronize_rcu_expedited();
	kvfree(qp->slots);
	return 0;
}

void strict_objects_ops(struct ib_device_ops *ops)
{
	ops->alloc_pd = alloc_pd;
	ops->dealloc_pd = dealloc_pd;
	ops->create_cq = create_cq;
	ops->destroy_cq = destroy_cq;
	ops->create_srq = create_srq;
	ops->modify_srq = modify_srq;
	ops->destroy_srq = destroy_srq;
	ops->create_qp = create_qp;
	ops->modify_qp = modify_qp;
	ops->destroy_qp = destroy_qp;
	ops->size_ib_pd = sizeof(struct strict_pd);
	ops->size_ib_cq = sizeof(struct strict_cq);
	ops->size_ib_srq = sizeof(struct strict_srq);
	ops->size_ib_qp = sizeof(struct strict_qp);
}

unsigned int strict_live(struct strict_adapter *adapter, enum strict_kind kind)
{
	guard(spinlock_irqsave)(&adapter->lock);
	return list_count_nodes(&adapter->objects[kind]);
}

/* Counts the queue pairs that share a receive queue, and make a sender wait 655 ms if it is empty. */
unsigned int strict_slow_rnr(struct strict_adapter *adapter)
{
	struct strict_object *object;
	unsigned int count = 0;

	guard(spinlock_irqsave)(&adapter->lock);
	strict_for_each(object, adapter, KIND_QP) {
		struct rxe_qp *qp = to_rqp(object->verbs);

		count += qp->srq && qp->attr.min_rnr_timer == LONGEST_RNR_TIMER;
	}
	return count;
}

/* Counts the queue pairs through which a peer can reach memory: those of @pd, or all. */
unsigned int strict_running(struct strict_adapter *adapter, struct ib_pd *pd)
{
	struct strict_object *object;
	unsigned int count = 0;

	guard(spinlock_irqsave)(&adapter->lock);
	strict_for_each(object, adapter, KIND_QP) {
		struct ib_qp *qp = object->verbs;
		enum ib_qp_state state = qp_state(to_rqp(qp));

		count += (!pd || qp->pd == pd) && state >= IB_QPS_RTR && state != IB_QPS_ERR;
	}
	return count;
}

/* Warns if the consumer, which should have gone, has left anything that it could have destroyed. */
void strict_audit(struct strict_adapter *adapter)
{
	unsigned int regions = atomic_read(&adapter->regions);
	unsigned int buffers = atomic_read(&adapter->buffers);
	unsigned int others = 0;

	for (int kind = 0; kind < KIND_COUNT; kind++)
		others += strict_live(adapter, kind);
	if (!others && !regions && !buffers)
		WRITE_ONCE(adapter->refused, false);
	else if (!READ_ONCE(adapter->refused))
		strict_warn("left behind: %u domains and queues, %u regions, %u mappings",
			    others, regions, buffers);
}

static void *first(struct strict_adapter *adapter, enum strict_kind kind)
{
	struct strict_object *object;

	object = list_first_entry_or_null(&adapter->objects[kind], struct strict_object, link);
	return object ? object->verbs : NULL;
}

/* Their owner may have been unloaded, so no handler of theirs may run. */
void strict_destroy_all(struct strict_adapter *adapter)
{
	struct strict_object *object;
	struct rxe_pool_elem *elem;
	unsigned long index;
	struct ib_qp *qp;
	void *verbs;

	strict_for_each(object, adapter, KIND_CQ) {
		struct ib_cq *cq = object->verbs;

		atomic_set(&to_strict_cq(cq)->armed, 0);
		cq->event_handler = NULL;
	}
	while ((qp = first(adapter, KIND_QP))) {
		qp->registered_event_handler = NULL;
		if (WARN_ON(ib_destroy_qp(qp)))
			return;
	}
	xa_for_each(&adapter->rxe.mr_pool.xa, index, elem) {
		struct rxe_mr *mr = elem->obj;

		if (mr->ibmr.type != IB_MR_TYPE_DMA)
			WARN_ON(ib_dereg_mr(&mr->ibmr));
	}
	while ((verbs = first(adapter, KIND_SRQ)) && !WARN_ON(ib_destroy_srq_user(verbs, NULL)))
		;
	while ((verbs = first(adapter, KIND_CQ)) && !WARN_ON(ib_destroy_cq_user(verbs, NULL)))
		;
	while ((verbs = first(adapter, KIND_PD)) && !WARN_ON(ib_dealloc_pd_user(verbs, NULL)))
		;
	/* The core frees a queue pair's address entry from there. */
	flush_workqueue(ib_wq);
}
