// SPDX-License-Identifier: GPL-2.0
/* Counting, delaying and failing the consumer's verbs. */
#include "strict.h"

const char *const strict_verb_names[VERB_COUNT] = {
	[VERB_ALLOC_PD] = "alloc_pd",
	[VERB_DEALLOC_PD] = "dealloc_pd",
	[VERB_CREATE_CQ] = "create_cq",
	[VERB_DESTROY_CQ] = "destroy_cq",
	[VERB_CREATE_SRQ] = "create_srq",
	[VERB_MODIFY_SRQ] = "modify_srq",
	[VERB_DESTROY_SRQ] = "destroy_srq",
	[VERB_CREATE_QP] = "create_qp",
	[VERB_MODIFY_QP] = "modify_qp",
	[VERB_DESTROY_QP] = "destroy_qp",
	[VERB_ALLOC_MR] = "alloc_mr",
	[VERB_DEREG_MR] = "dereg_mr",
	[VERB_QUERY_PORT] = "query_port",
	[VERB_MAP_SG] = "map_sg",
	[VERB_MAP_MR_SG] = "map_mr_sg",
	[VERB_POST_SEND] = "post_send",
	[VERB_POST_RECV] = "post_recv",
	[VERB_POST_SRQ_RECV] = "post_srq_recv",
	[VERB_POLL_CQ] = "poll_cq",
	[VERB_REQ_NOTIFY_CQ] = "req_notify_cq",
};

#define DESTRUCTIONS (BIT(VERB_DEALLOC_PD) | BIT(VERB_DESTROY_CQ) | BIT(VERB_DESTROY_SRQ) | \
		      BIT(VERB_DESTROY_QP) | BIT(VERB_DEREG_MR))

/* Like a firmware command it ignores signals. Changing the delay ends it. */
static void delay(struct strict_adapter *adapter, struct strict_fault *fault)
{
	unsigned int ms = READ_ONCE(fault->delay_ms);

	might_sleep();
	if (!ms)
		return;
	atomic_inc(&fault->waiting);
	wait_event_idle_timeout(adapter->delays, READ_ONCE(fault->delay_ms) != ms,
				msecs_to_jiffies(ms));
	atomic_dec(&fault->waiting);
}

/* Begins a verb. After an error the verb must change nothing. */
int strict_enter(struct ib_device *device, enum strict_verb verb)
{
	struct strict_adapter *adapter = to_adapter(device);
	struct strict_fault *fault = &adapter->faults[verb];

	atomic_inc(&fault->calls);
	if (verb < VERB_FIRST_ATOMIC)
		delay(adapter, fault);
	if (atomic_dec_if_positive(&fault->fail_next) < 0)
		return 0;
	if (BIT(verb) & DESTRUCTIONS)
		WRITE_ONCE(adapter->refused, true);
	atomic_inc(&fault->failed);
	return -EIO;
}

/* Ends every fault, and restores every setting. */
void strict_calm(struct strict_adapter *adapter)
{
	for (int verb = 0; verb < VERB_COUNT; verb++) {
		atomic_set(&adapter->faults[verb].fail_next, 0);
		WRITE_ONCE(adapter->faults[verb].delay_ms, 0);
	}
	wake_up_all(&adapter->delays);
	atomic_set(&adapter->sends_left, -1);
	for (int queue = 0; queue < QUEUE_COUNT; queue++)
		atomic_set(&adapter->fail_at[queue], 0);
	WRITE_ONCE(adapter->late_flushes, false);
	strict_stall(adapter, false);
	strict_mask(adapter, false);
	WRITE_ONCE(adapter->layout, LAYOUT_SCATTERED);
	WRITE_ONCE(adapter->lost_id, strict_profile->lost_id);
}
