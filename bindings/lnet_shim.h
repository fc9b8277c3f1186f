/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The whole interface between the Rust driver and an LNet core.
 *
 * bindings/lnet_shim.c implements the o2ib_shim_* half over Lustre's headers;
 * the test fixture in selftests/standin/ implements it without them. Rust
 * implements the o2ib_drv_* half. Nothing here depends on a Lustre release.
 *
 * NIDs are the 64-bit wire form and IPv4 addresses are in host order. A
 * function returning int gives 0 or a negative errno unless it says otherwise.
 * "Atomic" functions never sleep; all others need thread context and may.
 */
#ifndef O2IB_LNET_SHIM_H
#define O2IB_LNET_SHIM_H

#include <linux/bvec.h>
#include <linux/cpumask.h>
#include <linux/dma-direction.h>
#include <linux/scatterlist.h>
#include <linux/types.h>

struct device;
struct net;

struct o2ib_ni;		/* the core's network interface */
struct o2ib_msg;	/* the core's message */

#define O2IB_HDR_SIZE 72

enum o2ib_health {
	O2IB_HEALTH_OK,
	O2IB_HEALTH_LOCAL_INTERRUPT,
	O2IB_HEALTH_LOCAL_DROPPED,
	O2IB_HEALTH_LOCAL_ABORTED,
	O2IB_HEALTH_LOCAL_NO_ROUTE,
	O2IB_HEALTH_LOCAL_ERROR,
	O2IB_HEALTH_LOCAL_TIMEOUT,
	O2IB_HEALTH_REMOTE_ERROR,
	O2IB_HEALTH_REMOTE_DROPPED,
	O2IB_HEALTH_REMOTE_TIMEOUT,
	O2IB_HEALTH_NETWORK_TIMEOUT,
};

enum o2ib_log {
	O2IB_LOG_ERROR,		/* console and debug log */
	O2IB_LOG_WARNING,	/* console and debug log */
	O2IB_LOG_NETERROR,	/* debug log, mask "neterror" */
	O2IB_LOG_NET,		/* debug log, mask "net" */
};

/* The "lnd tunables" keys, in netlink order. */
enum o2ib_key {
	O2IB_KEY_PEERCREDITS_HIW = 1,
	O2IB_KEY_CONCURRENT_SENDS,
	O2IB_KEY_MAP_ON_DEMAND,
	O2IB_KEY_FMR_POOL_SIZE,
	O2IB_KEY_FMR_FLUSH_TRIGGER,
	O2IB_KEY_FMR_CACHE,
	O2IB_KEY_NTX,
	O2IB_KEY_CONNS_PER_PEER,
	O2IB_KEY_TIMEOUT,
	O2IB_KEY_TOS,
};

/* LNet's common tunables, then the o2ib ones, exactly as LNet stores them. */
struct o2ib_tunables {
	s32 peer_timeout;
	s32 peer_credits;
	s32 peer_buffer_credits;
	s32 credits;

	u32 peercredits_hiw;
	u32 map_on_demand;
	u32 concurrent_sends;
	u32 fmr_pool_size;
	u32 fmr_flush_trigger;
	u32 fmr_cache;
	u32 timeout;
	u16 conns_per_peer;
	u16 ntx;
	s16 tos;
};

/*
 * @len bytes starting @offset bytes into @vec. The array and its pages stay
 * valid until the message is finalised. @vec may be NULL if @len is 0.
 */
struct o2ib_buf {
	const struct bio_vec *vec;
	u32 count;
	u32 offset;
	u32 len;
	bool gpu;	/* the CPU must not copy it */
	bool sink;	/* to be written; otherwise only read */
};

struct o2ib_send {
	u8 hdr[O2IB_HDR_SIZE];	/* the LNet header in wire form */
	u64 target;		/* next hop */
	bool routed;		/* being forwarded, or the next hop is a router */
	bool vmflush;		/* sent in order to free memory */
	/* The payload. For a GET that is not routed, the whole sink. */
	struct o2ib_buf buf;
};

/* What the administrator asked for. Pointers last until shutdown returns. */
struct o2ib_ni_request {
	struct net *ns;
	const char *interface;	/* NULL if none was named */
	u32 net;		/* upper half of the NID */
	u32 addr;		/* 0 if none was given */
	bool large_nid;		/* the address does not fit a 64-bit NID */
	bool lnd_tunables_set;	/* if clear, only the common ones are valid */
	struct o2ib_tunables tunables;
};

/* Provided by the driver. @data is what o2ib_drv_startup() stored. */

int o2ib_drv_startup(struct o2ib_ni *ni, const struct o2ib_ni_request *req, void **data);
/* No other call with @data may be running or follow. */
void o2ib_drv_shutdown(void *data);
/* 0: the driver finalises @msg, perhaps before returning. Otherwise the core does. */
int o2ib_drv_send(void *data, struct o2ib_msg *msg, const struct o2ib_send *send);
/*
 * Consumes @rx, and always takes @msg, to finalise it. A NULL @msg discards the
 * message. @buf is never NULL: the wanted bytes, or a direct GET's source.
 */
void o2ib_drv_recv(void *rx, struct o2ib_msg *msg, const struct o2ib_buf *buf, u32 rlen);

int o2ib_drv_peer_at(void *data, u32 index, u64 *nid, u32 *refs);
int o2ib_drv_conn_at(void *data, u32 index, u64 *nid, u32 *mtu);
/* Prints the peer's connections to the console, and gives its reference count. */
int o2ib_drv_debug_peer(void *data, u64 nid, u32 *refs);
/* @nid may be all ones, for every peer. */
int o2ib_drv_disconnect(void *data, u64 nid);
int o2ib_drv_del_peer(void *data, u64 nid);

/* Atomic. */
u32 o2ib_drv_dev_prio(void *data, u32 dev_idx);
/* Atomic. Seconds. */
int o2ib_drv_timeout(void);
/* Settles the common tunables in @t and sets the rest to the raw defaults. */
void o2ib_drv_default_tunables(struct o2ib_tunables *t);
/* Atomic. @key is an enum o2ib_key; unknown ones are skipped. */
int o2ib_drv_set_tunable(struct o2ib_tunables *t, u32 key, s64 value);

/* Provided by the core. */

/* From module init and exit. The core pins the module while any NI is up. */
int o2ib_shim_register(void);
void o2ib_shim_unregister(void);

/*
 * During startup only: records the outcome in @ni, the interface name if none
 * was given, and the device's NUMA @node (or NUMA_NO_NODE). The NI's CPTs are
 * final afterwards.
 */
int o2ib_shim_ni_configure(struct o2ib_ni *ni, u32 addr, const char *interface, int node,
			   const struct o2ib_tunables *t);
/* Atomic. True once startup has returned and until removal begins. */
bool o2ib_shim_ni_active(struct o2ib_ni *ni);
/* Atomic. The live value, which LNet can change. */
u32 o2ib_shim_ni_conns_per_peer(struct o2ib_ni *ni);
/* May be called during startup and shutdown, and with an unchanged value. */
void o2ib_shim_ni_set_fatal(struct o2ib_ni *ni, bool fatal);
/* @last_alive is in monotonic seconds, 0 for never. */
void o2ib_shim_peer_down(struct o2ib_ni *ni, u64 nid, s64 last_alive);

/* On success exactly one o2ib_drv_recv() with @rx follows, or already has. */
int o2ib_shim_parse(struct o2ib_ni *ni, const u8 *hdr, u64 from, void *rx, bool rdma);
void o2ib_shim_finalize(struct o2ib_msg *msg, int status, enum o2ib_health health);
/* For a direct GET: a second message to finalise after @get, which is then never resent; or NULL. */
struct o2ib_msg *o2ib_shim_create_reply(struct o2ib_ni *ni, struct o2ib_msg *get);
/* @len must not exceed the sink's length. */
void o2ib_shim_set_reply_len(struct o2ib_ni *ni, struct o2ib_msg *reply, u32 len);
/* Whether a drop rule fails this send, and then with which health status. */
bool o2ib_shim_inject_error(struct o2ib_msg *msg, enum o2ib_health *health);
/* The ways in which LNet could reach the next hop of @msg, which came from o2ib_drv_send(). */
struct o2ib_routes {
	u32 local_nis;
	u32 peer_nis; /* on nets that this node is on */
	u32 routers; /* to the same nets as the next hop, which counts too; 0 if that is none */
};

/* The caller holds no spinlock. */
void o2ib_shim_routes(struct o2ib_msg *msg, struct o2ib_routes *routes);
/* Whether fail_loc 0xf201 asks for this registration to come up short. */
bool o2ib_shim_inject_short_map(void);

/* CPU partitions. All atomic but o2ib_shim_cpt_bind(), which moves the caller. */
u32 o2ib_shim_cpt_count(void);
bool o2ib_shim_ni_has_cpt(struct o2ib_ni *ni, u32 cpt);
u32 o2ib_shim_cpt_of(struct o2ib_ni *ni, u64 nid);
const struct cpumask *o2ib_shim_cpt_mask(u32 cpt);
int o2ib_shim_cpt_node(u32 cpt);
int o2ib_shim_cpt_bind(u32 cpt);

/* GPUDirect. Mapping gives the entry count, 0 for ordinary memory, or an errno. */
int o2ib_shim_gpu_map(struct device *dev, struct scatterlist *sg, int count,
		      enum dma_data_direction dir);
void o2ib_shim_gpu_unmap(struct device *dev, struct scatterlist *sg, int count,
			 enum dma_data_direction dir);
/* Atomic. @dev may be NULL. */
u32 o2ib_shim_dev_prio(struct device *dev, u32 dev_idx);

/* Atomic. LNet's own figure for a driver's timeout, in seconds. */
int o2ib_shim_lnd_timeout(void);
/* Atomic. Whether a line at @level would be kept. */
bool o2ib_shim_log_enabled(enum o2ib_log level);
/* Atomic. One line without its newline. The driver does the rate limiting. */
void o2ib_shim_log(enum o2ib_log level, const char *line);

#endif /* O2IB_LNET_SHIM_H */
