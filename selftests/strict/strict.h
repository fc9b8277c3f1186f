/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The strict adapter: soft-RoCE, made to forgive no more than hardware does.
 * Documentation/developer/strict-adapter.md describes it.
 *
 * The "consumer" is the driver under test. The RDMA core's management queue
 * pair uses the same DMA and interrupts, but meets no fault and is not counted.
 */
#ifndef STRICT_H
#define STRICT_H

#include <linux/irq_work.h>

#include "rxe.h"
#include "rxe_queue.h"

struct strict_profile {
	const char *name;
	enum rdma_driver_id driver_id;
	int max_sge;
	int max_qp_wr;
	int max_cqe;
	int max_srq_wr;
	bool dma;
	bool gaps;
	/* Keys change as requests are posted, and the send queue then waits at an invalidation. */
	bool keys_change_at_post;
	bool regions_hold_pd;	/* a domain cannot be freed with a region in it */
	bool no_last_wqe;	/* the last-WQE event never comes */
	bool broken_srq;	/* a queue pair with a shared receive queue crashes at RTR */
	bool stale_completions;	/* completions outlive their queue pair, and point to it */
	bool stop_drops_successes;	/* stopping a queue pair flushes what is not yet polled */
	/* As with NVIDIA's stack: a try lasts 2.15 s, and accepting resets the RNR timer. */
	bool infiniband_timers;
	/* If not 0, this event comes before the completion that says that retries have run out. */
	enum ib_event_type retry_event;
	/* If not 0, wide requests fill a send queue of this many bytes before max_qp_wr. */
	u32 send_queue_bytes;
	/* If not 0, a send with this identifier never completes. */
	u64 lost_id;
};

/* Those before VERB_FIRST_ATOMIC may sleep, and so can be delayed. */
enum strict_verb {
	VERB_ALLOC_PD,
	VERB_DEALLOC_PD,
	VERB_CREATE_CQ,
	VERB_DESTROY_CQ,
	VERB_CREATE_SRQ,
	VERB_MODIFY_SRQ,
	VERB_DESTROY_SRQ,
	VERB_CREATE_QP,
	VERB_MODIFY_QP,
	VERB_DESTROY_QP,
	VERB_ALLOC_MR,
	VERB_DEREG_MR,
	VERB_QUERY_PORT,
	VERB_FIRST_ATOMIC,
	VERB_MAP_SG = VERB_FIRST_ATOMIC,
	VERB_MAP_MR_SG,
	VERB_POST_SEND,
	VERB_POST_RECV,
	VERB_POST_SRQ_RECV,
	VERB_POLL_CQ,
	VERB_REQ_NOTIFY_CQ,
	VERB_COUNT
};

struct strict_fault {
	atomic_t calls;
	atomic_t failed;
	atomic_t waiting;	/* calls that are being delayed now */
	atomic_t fail_next;
	unsigned int delay_ms;
};

enum strict_count {
	COUNT_REGISTRATIONS,
	COUNT_GAP_MAPS,
	COUNT_INVALIDATIONS,
	COUNT_FENCED_SENDS,
	COUNT_STALLS,
	COUNT_WRITES,
	COUNT_UNSIGNALLED_WRITES,
	COUNT_PEAK_WRITE_BYTES,
	COUNT_REPLAYS_SKIPPED,
	COUNT_INTERRUPTS,
	COUNT_SCRAMBLED,
	COUNT_LOST,
	COUNT_FORGOTTEN,
	COUNT_COUNT
};

enum strict_layout { LAYOUT_SCATTERED, LAYOUT_MERGED, LAYOUT_SWIOTLB, LAYOUT_COUNT };

enum strict_queue { QUEUE_SEND, QUEUE_RECEIVE, QUEUE_COUNT };

/* In the order in which they can be destroyed. */
enum strict_kind { KIND_QP, KIND_SRQ, KIND_CQ, KIND_PD, KIND_COUNT };

struct strict_adapter {
	struct rxe_dev rxe;
	struct list_head link;
	struct device *dma;

	spinlock_t lock;	/* for @objects */
	struct list_head objects[KIND_COUNT];	/* the consumer's */
	atomic_t regions;	/* the consumer's */
	atomic_t buffers;	/* the consumer's mappings */

	struct strict_fault faults[VERB_COUNT];
	wait_queue_head_t delays;
	bool refused;		/* a destruction has failed, so leaks are excused */
	bool stalled;		/* the consumer's send queues stand still */
	bool masked;		/* its completion queues do not interrupt */
	bool late_flushes;	/* its failed requests are not reported */
	atomic_t sends_left;	/* SENDs that may leave before its send queues stall; or -1 */
	atomic_t fail_at[QUEUE_COUNT];	/* counts down to the success that fails a queue pair */
	enum strict_layout layout;
	u64 lost_id;
	atomic64_t counts[COUNT_COUNT];
};

struct strict_object {
	struct list_head link;
	void *verbs;		/* its struct ib_qp, ib_srq, ib_cq or ib_pd */
	bool consumer;
};

struct strict_pd {
	struct rxe_pd rxe;
	struct strict_object object;
};

struct strict_srq {
	struct rxe_srq rxe;
	struct strict_object object;
};

struct strict_cq {
	struct rxe_cq rxe;
	struct strict_object object;
	struct irq_work interrupt;
	atomic_t armed;
	bool dangling;		/* a completion in it points to a destroyed queue pair */
	atomic_t pending;	/* an interrupt is due, and may be masked */
};

struct strict_slot {
	u32 write_bytes;
	bool signalled;
};

struct strict_qp {
	struct rxe_qp rxe;
	struct strict_object object;
	void (*event_handler)(struct ib_event *event, void *context);	/* the core's */
	bool cut;		/* of each message, only the first packet leaves */
	bool flush_due;		/* a failed request has yet to be reported */
	bool forgets[QUEUE_COUNT];	/* successes are polled as flushes */

	spinlock_t lock;	/* for the rest */
	struct strict_slot *slots;	/* a ring; only the consumer's have one */
	u32 size, first, used;
	u64 write_bytes;
};

#define to_adapter(device)	container_of(device, struct strict_adapter, rxe.ib_dev)
#define to_strict_pd(pd)	container_of(pd, struct strict_pd, rxe.ibpd)
#define to_strict_srq(srq)	container_of(srq, struct strict_srq, rxe.ibsrq)
#define to_strict_cq(cq)	container_of(cq, struct strict_cq, rxe.ibcq)
#define to_strict_qp(qp)	container_of(qp, struct strict_qp, rxe.ibqp)

#define strict_for_each(object, adapter, kind) \
	list_for_each_entry(object, &(adapter)->objects[kind], link)

static inline void strict_count(struct ib_device *device, enum strict_count count)
{
	atomic64_inc(&to_adapter(device)->counts[count]);
}

/* Reports a consumer's mistake. One mistake is usually made many times over. */
#define strict_warn(format, ...) \
	WARN_RATELIMIT(1, "strict adapter: " format "\n", ##__VA_ARGS__)

/* What soft-RoCE calls in place of the function named; see Kbuild. */
typeof(_ib_alloc_device) strict_alloc_device;
typeof(ib_register_device) strict_register_device;
typeof(ib_unregister_driver) strict_unregister_driver;
typeof(ib_device_get_by_netdev) strict_device_get_by_netdev;
typeof(ib_get_eth_speed) strict_get_eth_speed;
typeof(rxe_alloc_wq) strict_init;
typeof(rxe_destroy_wq) strict_exit;
typeof(rxe_sender) strict_sender;
typeof(rxe_init_packet) strict_init_packet;
typeof(rxe_xmit_packet) strict_xmit_packet;
typeof(rxe_reg_fast_mr) strict_reg_fast_mr;
typeof(rxe_invalidate_mr) strict_invalidate_mr;
typeof(rxe_cq_post) strict_cq_post;

/* completions.c */
void strict_completions_ops(struct ib_device_ops *ops);
void strict_cq_init(struct strict_cq *cq);
void strict_mask(struct strict_adapter *adapter, bool masked);
void strict_cq_forget(struct ib_cq *cq, struct ib_qp *qp);
void strict_forget_successes(struct ib_qp *qp);

/* control.c */
void strict_control_init(void);
void strict_control_exit(void);
void strict_control_add(struct strict_adapter *adapter);
void strict_control_remove(struct strict_adapter *adapter);

/* device.c */
extern struct ib_device_ops strict_rxe;	/* soft-RoCE's own verbs */

/* dma.c */
int strict_dma_init(void);
void strict_dma_exit(void);
struct device *strict_dma_device(struct strict_adapter *adapter, const char *name);
void strict_dma_remove(struct strict_adapter *adapter);
int strict_dma_access(struct strict_adapter *adapter, u64 address, void *data, u32 length,
		      bool write);
void strict_dma_expose(u64 address, u32 region);
bool strict_dma_same_mapping(u64 one, u64 other);

/* events.c */
int strict_device_event(struct strict_adapter *adapter, enum ib_event_type type);
void strict_queue_event(struct strict_adapter *adapter, enum strict_kind kind, int type);
void strict_flush(struct strict_adapter *adapter, bool forget);
void strict_unplug(struct strict_adapter *adapter, bool under_rtnl, unsigned int pause_ms);
#define STRICT_COMPLETION (-1)	/* a type for strict_queue_event() */

/* faults.c */
extern const char *const strict_verb_names[VERB_COUNT];
int strict_enter(struct ib_device *device, enum strict_verb verb);
void strict_calm(struct strict_adapter *adapter);

/* objects.c */
void strict_objects_ops(struct ib_device_ops *ops);
unsigned int strict_live(struct strict_adapter *adapter, enum strict_kind kind);
unsigned int strict_slow_rnr(struct strict_adapter *adapter);
unsigned int strict_running(struct strict_adapter *adapter, struct ib_pd *pd);
void strict_audit(struct strict_adapter *adapter);
void strict_destroy_all(struct strict_adapter *adapter);

/* profiles.c */
extern const struct strict_profile *strict_profile;
int strict_profile_choose(void);
void strict_profile_limit(struct ib_device_attr *attr);
bool strict_profile_fits(const struct ib_qp_cap *cap);

/* regions.c */
void strict_regions_ops(struct ib_device_ops *ops);
void strict_regions_drop(struct ib_pd *pd);
void strict_region_check_dead(struct strict_adapter *adapter, u32 region, u64 address);

/* sends.c */
void strict_sends_ops(struct ib_device_ops *ops);
void strict_sends_retire(struct ib_qp *qp);
void strict_stall(struct strict_adapter *adapter, bool stalled);
void strict_cut(struct strict_adapter *adapter);

/* weak_mr.c */
typeof(rxe_mr_copy) strict_mr_copy_by_cpu;

#endif
