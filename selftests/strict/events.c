// SPDX-License-Identifier: GPL-2.0
/* Events that nothing caused, and the adapter's removal. */
#include <linux/delay.h>
#include <linux/rtnetlink.h>

#include "strict.h"

struct injection {
	struct irq_work work;
	struct strict_adapter *adapter;
	enum strict_kind kind;
	int type;
};

/* It goes through the core, and changes nothing in the adapter. */
int strict_device_event(struct strict_adapter *adapter, enum ib_event_type type)
{
	struct ib_device *device = &adapter->rxe.ib_dev;
	struct ib_event event = { .device = device, .element.port_num = RXE_PORT, .event = type };

	if (!ib_device_try_get(device))
		return -ENODEV;
	ib_dispatch_event(&event);
	ib_device_put(device);
	return 0;
}

static void deliver(struct ib_device *device, enum strict_kind kind, void *verbs, int type)
{
	struct ib_event event = { .device = device, .event = type };
	struct ib_srq *srq = verbs;
	struct ib_qp *qp = verbs;
	struct ib_cq *cq = verbs;

	if (kind == KIND_QP) {
		event.element.qp = qp;
		qp->event_handler(&event, qp->qp_context);
	} else if (kind == KIND_SRQ && srq->event_handler) {
		event.element.srq = srq;
		srq->event_handler(&event, srq->srq_context);
	} else if (kind == KIND_CQ && type == STRICT_COMPLETION) {
		cq->comp_handler(cq, cq->cq_context);
	} else if (kind == KIND_CQ && cq->event_handler) {
		event.element.cq = cq;
		cq->event_handler(&event, cq->cq_context);
	}
}

static void deliver_to_all(struct irq_work *work)
{
	struct injection *injection = container_of(work, struct injection, work);
	struct strict_adapter *adapter = injection->adapter;
	struct strict_object *object;

	guard(spinlock)(&adapter->lock);
	strict_for_each(object, adapter, injection->kind)
		deliver(&adapter->rxe.ib_dev, injection->kind, object->verbs, injection->type);
}

/* Calls the handler of each of the consumer's queues of one kind, from a hard interrupt. */
void strict_queue_event(struct strict_adapter *adapter, enum strict_kind kind, int type)
{
	struct injection injection = { IRQ_WORK_INIT_HARD(deliver_to_all), adapter, kind, type };

	irq_work_queue(&injection.work);
	irq_work_sync(&injection.work);
}

/* Fails the consumer's queue pairs without an event, so that only their completions tell. */
void strict_flush(struct strict_adapter *adapter, bool forget)
{
	struct strict_object *object;

	guard(spinlock_irqsave)(&adapter->lock);
	strict_for_each(object, adapter, KIND_QP) {
		rxe_qp_error(to_rqp(object->verbs));
		if (forget)
			strict_forget_successes(object->verbs);
	}
}

/* Reports the port down, pauses, and unregisters: the order in which drivers reset an adapter. */
void strict_unplug(struct strict_adapter *adapter, bool under_rtnl, unsigned int pause_ms)
{
	struct ib_device *device = &adapter->rxe.ib_dev;

	if (under_rtnl)
		rtnl_lock();
	if (ib_device_try_get(device)) {
		rxe_port_down(&adapter->rxe);
		msleep(pause_ms);
		ib_unregister_device_and_put(device);
	}
	if (under_rtnl)
		rtnl_unlock();
}
