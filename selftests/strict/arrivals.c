// SPDX-License-Identifier: GPL-2.0
/*
 * Keeps a queue pair alive while soft-RoCE hands it a packet.
 *
 * Soft-RoCE queues the packet, which owns the only reference that it holds, and then schedules the
 * queue pair's task. Another CPU can drop the packet in between, and so let a waiting
 * ib_destroy_qp() free the queue pair. No consumer can prevent that, and no adapter does it.
 */
#include "strict.h"

typeof(rxe_resp_queue_pkt) strict_queue_request, strict_queue_response;

static void queue(struct rxe_qp *qp, struct sk_buff *skb, typeof(rxe_resp_queue_pkt) *theirs)
{
	rxe_get(qp);
	theirs(qp, skb);
	rxe_put(qp);
}

void strict_queue_request(struct rxe_qp *qp, struct sk_buff *skb)
{
	queue(qp, skb, rxe_resp_queue_pkt);
}

void strict_queue_response(struct rxe_qp *qp, struct sk_buff *skb)
{
	queue(qp, skb, rxe_comp_queue_pkt);
}
