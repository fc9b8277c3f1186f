// SPDX-License-Identifier: GPL-2.0
/*
 * The core's half of lnet_shim.h, over Lustre's LNet. This is the only file
 * that includes a Lustre header. It translates and decides nothing.
 *
 * lustre.mk sets the O2IB_HAVE_* macros from what the tree's headers declare.
 */
#define DEBUG_SUBSYSTEM S_LND

#include <linux/inetdevice.h>
#include <linux/module.h>
#include <linux/uio.h>
#include <net/netlink.h>

/* In angle brackets, GCC before 10 would expand "linux" here, which it defines as 1. */
#if __has_include("linux/libcfs/libcfs.h")
#include <linux/libcfs/libcfs.h>
#else
#include <libcfs/libcfs.h>
#endif

#if __has_include("linux/lnet/lib-lnet.h")
#include <linux/lnet/lib-lnet.h>
#include <linux/lnet/lnet_rdma.h>
#else
#include <lnet/lib-lnet.h>
#include <lnet/lnet_rdma.h>
#endif

#include "lnet_shim.h"

#define TUNABLES_VERSION	1
#define FAIL_LOC_SHORT_MAP	0xf201

static_assert(sizeof(struct lnet_hdr_nid4) == O2IB_HDR_SIZE);

#define SAME_HEALTH(name) \
	static_assert((int)O2IB_HEALTH_##name == (int)LNET_MSG_STATUS_##name)
SAME_HEALTH(OK);
SAME_HEALTH(LOCAL_INTERRUPT);
SAME_HEALTH(LOCAL_DROPPED);
SAME_HEALTH(LOCAL_ABORTED);
SAME_HEALTH(LOCAL_NO_ROUTE);
SAME_HEALTH(LOCAL_ERROR);
SAME_HEALTH(LOCAL_TIMEOUT);
SAME_HEALTH(REMOTE_ERROR);
SAME_HEALTH(REMOTE_DROPPED);
SAME_HEALTH(REMOTE_TIMEOUT);
SAME_HEALTH(NETWORK_TIMEOUT);

static struct lnet_ni *lnet_ni_of(struct o2ib_ni *ni)
{
	return (struct lnet_ni *)ni;
}

static struct lnet_msg *lnet_msg_of(struct o2ib_msg *msg)
{
	return (struct lnet_msg *)msg;
}

/* Tunables */

static void load_common(struct o2ib_tunables *t,
			const struct lnet_ioctl_config_lnd_cmn_tunables *from)
{
	t->peer_timeout = from->lct_peer_timeout;
	t->peer_credits = from->lct_peer_tx_credits;
	t->peer_buffer_credits = from->lct_peer_rtr_credits;
	t->credits = from->lct_max_tx_credits;
}

static void store_common(const struct o2ib_tunables *t,
			 struct lnet_ioctl_config_lnd_cmn_tunables *to)
{
	to->lct_peer_timeout = t->peer_timeout;
	to->lct_peer_tx_credits = t->peer_credits;
	to->lct_peer_rtr_credits = t->peer_buffer_credits;
	to->lct_max_tx_credits = t->credits;
}

static void load_lnd(struct o2ib_tunables *t, const struct lnet_lnd_tunables *lnd)
{
	const struct lnet_ioctl_config_o2iblnd_tunables *from = &lnd->lnd_tun_u.lnd_o2ib;

	t->peercredits_hiw = from->lnd_peercredits_hiw;
	t->map_on_demand = from->lnd_map_on_demand;
	t->concurrent_sends = from->lnd_concurrent_sends;
	t->fmr_pool_size = from->lnd_fmr_pool_size;
	t->fmr_flush_trigger = from->lnd_fmr_flush_trigger;
	t->fmr_cache = from->lnd_fmr_cache;
	t->conns_per_peer = from->lnd_conns_per_peer;
	t->ntx = from->lnd_ntx;
#ifdef O2IB_HAVE_NETLINK
	t->timeout = from->lnd_timeout;
	t->tos = from->lnd_tos;
#else
	t->tos = -1;
#endif
}

static void store_lnd(const struct o2ib_tunables *t, struct lnet_lnd_tunables *lnd)
{
	struct lnet_ioctl_config_o2iblnd_tunables *to = &lnd->lnd_tun_u.lnd_o2ib;

	to->lnd_version = TUNABLES_VERSION;
	to->lnd_peercredits_hiw = t->peercredits_hiw;
	to->lnd_map_on_demand = t->map_on_demand;
	to->lnd_concurrent_sends = t->concurrent_sends;
	to->lnd_fmr_pool_size = t->fmr_pool_size;
	to->lnd_fmr_flush_trigger = t->fmr_flush_trigger;
	to->lnd_fmr_cache = t->fmr_cache;
	WRITE_ONCE(to->lnd_conns_per_peer, t->conns_per_peer);
	to->lnd_ntx = t->ntx;
#ifdef O2IB_HAVE_NETLINK
	to->lnd_timeout = t->timeout;
	to->lnd_tos = t->tos;
#endif
}

#ifdef O2IB_HAVE_TUN_DEFAULTS
static int shim_tun_defaults(struct lnet_lnd_tunables *lnd,
			     struct lnet_ioctl_config_lnd_cmn_tunables *common)
{
	struct o2ib_tunables t = {};

	load_common(&t, common);
	o2ib_drv_default_tunables(&t);
	store_common(&t, common);
	store_lnd(&t, lnd);
	return 0;
}
#endif

#ifdef O2IB_HAVE_NETLINK
#define KEY(key, name, type) \
	[O2IB_KEY_##key] = { .lkp_value = name, .lkp_data_type = type }

static const struct ln_key_list shim_keys = {
	.lkl_maxattr = O2IB_KEY_TOS,
	.lkl_list = {
		KEY(PEERCREDITS_HIW, "peercredits_hiw", NLA_U32),
		KEY(CONCURRENT_SENDS, "concurrent_sends", NLA_U32),
		KEY(MAP_ON_DEMAND, "map_on_demand", NLA_FLAG),
		KEY(FMR_POOL_SIZE, "fmr_pool_size", NLA_U32),
		KEY(FMR_FLUSH_TRIGGER, "fmr_flush_trigger", NLA_U32),
		KEY(FMR_CACHE, "fmr_cache", NLA_U32),
		KEY(NTX, "ntx", NLA_U16),
		KEY(CONNS_PER_PEER, "conns_per_peer", NLA_U16),
		KEY(TIMEOUT, "timeout", NLA_U32),
		KEY(TOS, "tos", NLA_S16),
	},
};

#ifdef O2IB_HAVE_EXPORT_BACKUP
static int shim_nl_get(int cmd, struct sk_buff *skb, int type, void *data, bool backup)
{
#else
static int shim_nl_get(int cmd, struct sk_buff *skb, int type, void *data)
{
	const bool backup = false;
#endif
	struct lnet_ni *ni = data;
	struct o2ib_tunables t;

	if (cmd != LNET_CMD_NETS || type != LNET_NET_LOCAL_NI_ATTR_LND_TUNABLES)
		return -EOPNOTSUPP;

	load_lnd(&t, &ni->ni_lnd_tunables);
	if (nla_put_u32(skb, O2IB_KEY_PEERCREDITS_HIW, t.peercredits_hiw) ||
	    nla_put_flag(skb, O2IB_KEY_MAP_ON_DEMAND) ||
	    nla_put_u32(skb, O2IB_KEY_CONCURRENT_SENDS, t.concurrent_sends) ||
	    nla_put_u32(skb, O2IB_KEY_FMR_POOL_SIZE, t.fmr_pool_size) ||
	    nla_put_u32(skb, O2IB_KEY_FMR_FLUSH_TRIGGER, t.fmr_flush_trigger) ||
	    nla_put_u32(skb, O2IB_KEY_FMR_CACHE, t.fmr_cache) ||
	    nla_put_u16(skb, O2IB_KEY_NTX, t.ntx) ||
	    nla_put_u16(skb, O2IB_KEY_CONNS_PER_PEER, t.conns_per_peer) ||
	    (!backup && nla_put_u32(skb, O2IB_KEY_TIMEOUT, o2ib_drv_timeout())) ||
	    nla_put_s16(skb, O2IB_KEY_TOS, t.tos))
		return -EMSGSIZE;
	return 0;
}

static int shim_nl_set(int cmd, struct nlattr *attr, int key, void *data)
{
	struct o2ib_tunables t = {};
	int rc;

	if (cmd != LNET_CMD_NETS)
		return -EOPNOTSUPP;
	if (!attr || nla_type(attr) != LN_SCALAR_ATTR_INT_VALUE || nla_len(attr) < sizeof(s64))
		return -EINVAL;

	load_lnd(&t, data);
	rc = o2ib_drv_set_tunable(&t, key, nla_get_s64(attr));
	if (!rc)
		store_lnd(&t, data);
	return rc;
}
#endif /* O2IB_HAVE_NETLINK */

/* Interfaces */

static int shim_startup(struct lnet_ni *ni)
{
	struct o2ib_ni_request req = {
		.ns = ni->ni_net_ns,
		.net = LNET_NID_NET(&ni->ni_nid),
		.large_nid = !nid_is_nid4(&ni->ni_nid),
		.lnd_tunables_set = ni->ni_lnd_tunables_set,
	};
	int rc;

	if (ni->ni_interface && ni->ni_interface[0])
		req.interface = ni->ni_interface;
	if (!req.large_nid)
		req.addr = be32_to_cpu(ni->ni_nid.nid_addr[0]);
	load_common(&req.tunables, &ni->ni_net->net_tunables);
	load_lnd(&req.tunables, &ni->ni_lnd_tunables);

	/* LNet takes no reference on a driver's module. */
	if (!try_module_get(THIS_MODULE))
		return -ENODEV;
	rc = o2ib_drv_startup((struct o2ib_ni *)ni, &req, &ni->ni_data);
	if (rc)
		module_put(THIS_MODULE);
	return rc;
}

static void shim_shutdown(struct lnet_ni *ni)
{
	if (!ni->ni_data)
		return;
	o2ib_drv_shutdown(ni->ni_data);
	ni->ni_data = NULL;
	/* Unloading waits for the LND mutex, which the caller holds. */
	module_put(THIS_MODULE);
}

/* A software RDMA device has no NUMA node of its own, but its network card has. */
static int node_of_address(struct net *ns, u32 addr)
{
	struct net_device *dev = ip_dev_find(ns, cpu_to_be32(addr));
	int node = dev ? dev_to_node(&dev->dev) : NUMA_NO_NODE;

	if (dev)
		dev_put(dev);
	return node;
}

int o2ib_shim_ni_configure(struct o2ib_ni *handle, u32 addr, const char *interface, int node,
			   const struct o2ib_tunables *t)
{
	struct lnet_ni *ni = lnet_ni_of(handle);

#ifdef O2IB_HAVE_ADD_INTERFACE
	if (!ni->ni_interface || !ni->ni_interface[0]) {
		int rc = lnet_ni_add_interface(ni, (char *)interface);

		if (rc)
			return rc;
	}
#endif
	lnet_nid4_to_nid(LNET_MKNID(LNET_NID_NET(&ni->ni_nid), addr), &ni->ni_nid);
	if (node == NUMA_NO_NODE)
		node = node_of_address(ni->ni_net_ns, addr);
	ni->ni_dev_cpt = cfs_cpt_of_node(lnet_cpt_table(), node);
	store_common(t, &ni->ni_net->net_tunables);
	store_lnd(t, &ni->ni_lnd_tunables);
#ifdef O2IB_HAVE_DEFAULT_CPTS
	return lnet_ni_set_default_cpts(ni);
#else
	return 0;
#endif
}

bool o2ib_shim_ni_active(struct o2ib_ni *ni)
{
	return READ_ONCE(lnet_ni_of(ni)->ni_state) == LNET_NI_STATE_ACTIVE;
}

u32 o2ib_shim_ni_conns_per_peer(struct o2ib_ni *ni)
{
	return READ_ONCE(lnet_ni_of(ni)->ni_lnd_tunables.lnd_tun_u.lnd_o2ib.lnd_conns_per_peer);
}

void o2ib_shim_ni_set_fatal(struct o2ib_ni *handle, bool fatal)
{
	struct lnet_ni *ni = lnet_ni_of(handle);
#ifdef O2IB_HAVE_LINK_STATE
	bool was = lnet_set_link_fatal_state(ni, fatal);

	if (was == fatal || !o2ib_shim_ni_active(handle))
		return;
	/* Up to 2.17.0, each ping buffer inherits "down" from the one before. */
	if (!fatal && atomic_read(&ni->ni_healthv))
		lnet_ni_set_status(ni, LNET_NI_STATUS_UP);
	lnet_mark_ping_buffer_for_update();
#else

	atomic_set(&ni->ni_fatal_error_on, fatal);
#endif
}

void o2ib_shim_peer_down(struct o2ib_ni *ni, u64 nid, s64 last_alive)
{
#ifdef O2IB_HAVE_LARGE_NOTIFY
	struct lnet_nid peer;

	lnet_nid4_to_nid(nid, &peer);
	lnet_notify(lnet_ni_of(ni), &peer, false, false, last_alive);
#else
	lnet_notify(lnet_ni_of(ni), nid, false, false, last_alive);
#endif
}

static int shim_ctl(struct lnet_ni *ni, unsigned int cmd, void *arg)
{
	struct libcfs_ioctl_data *ioc = arg;

	switch (cmd) {
	case IOC_LIBCFS_GET_PEER:
		/* "lnetctl debug peer" names a NID; "lctl peer_list" leaves it 0. */
		if (ioc->ioc_nid)
			return o2ib_drv_debug_peer(ni->ni_data, ioc->ioc_nid, &ioc->ioc_count);
		return o2ib_drv_peer_at(ni->ni_data, ioc->ioc_count, &ioc->ioc_nid,
					&ioc->ioc_count);
	case IOC_LIBCFS_GET_CONN:
		return o2ib_drv_conn_at(ni->ni_data, ioc->ioc_count, &ioc->ioc_nid,
					&ioc->ioc_u32[0]);
	case IOC_LIBCFS_DEL_PEER:
		return o2ib_drv_del_peer(ni->ni_data, ioc->ioc_nid);
	case IOC_LIBCFS_CLOSE_CONNECTION:
		return o2ib_drv_disconnect(ni->ni_data, ioc->ioc_nid);
	default:
		return -EINVAL;
	}
}

/* Messages */

static bool in_gpu(struct lnet_libmd *md)
{
#ifdef O2IB_HAVE_GPU_MD
	return lnet_md_is_gpu(md);
#else
	/* LNet's own test, whose result it records only for some of what it sends. */
	return md && md->md_niov && lnet_is_rdma_only_page(md->md_kiov[0].bv_page);
#endif
}

static int shim_send(struct lnet_ni *ni, void *private, struct lnet_msg *msg)
{
	struct o2ib_send send = {
		.target = lnet_nid_to_nid4(&msg->msg_target.nid),
		.routed = msg->msg_routing || msg->msg_target_is_router,
		.vmflush = msg->msg_vmflush,
		.buf.gpu = in_gpu(msg->msg_md),
	};

	/* The conversions would silently shorten a longer address. */
	if (!nid_is_nid4(&msg->msg_target.nid) || !nid_is_nid4(&msg->msg_hdr.src_nid) ||
	    !nid_is_nid4(&msg->msg_hdr.dest_nid)) {
		CERROR("cannot send from %s to %s: the o2ib protocol carries only IPv4 NIDs\n",
		       libcfs_nidstr(&msg->msg_hdr.src_nid), libcfs_nidstr(&msg->msg_hdr.dest_nid));
		return -EAFNOSUPPORT;
	}
	lnet_hdr_to_nid4(&msg->msg_hdr, (struct lnet_hdr_nid4 *)send.hdr);

	if (msg->msg_type == LNET_MSG_GET && !send.routed) {
		send.buf.vec = msg->msg_md->md_kiov;
		send.buf.count = msg->msg_md->md_niov;
		send.buf.len = msg->msg_md->md_length;
		send.buf.sink = true;
	} else if (msg->msg_len) {
		send.buf.vec = msg->msg_kiov;
		send.buf.count = msg->msg_niov;
		send.buf.offset = msg->msg_offset;
		send.buf.len = msg->msg_len;
	}
	return o2ib_drv_send(ni->ni_data, (struct o2ib_msg *)msg, &send);
}

static int receive(void *rx, struct lnet_msg *msg, struct o2ib_buf *buf, u32 rlen)
{
	if (msg) {
		buf->gpu = in_gpu(msg->msg_md);
		/* A matched direct GET comes back as its own reply. */
		buf->sink = msg->msg_ev.type != LNET_EVENT_GET;
	}
	o2ib_drv_recv(rx, (struct o2ib_msg *)msg, buf, rlen);
	return 0;
}

#ifdef O2IB_HAVE_RECV_ITER
static int shim_recv(struct lnet_ni *ni, void *rx, struct lnet_msg *msg, int delayed,
		     struct iov_iter *to, unsigned int rlen)
{
	struct o2ib_buf buf = {
		.vec = to->bvec,
		.count = to->nr_segs,
		.offset = to->iov_offset,
		.len = iov_iter_count(to),
	};

	return receive(rx, msg, &buf, rlen);
}
#else
static int shim_recv(struct lnet_ni *ni, void *rx, struct lnet_msg *msg, int delayed,
		     unsigned int count, struct bio_vec *vec, unsigned int offset,
		     unsigned int len, unsigned int rlen)
{
	/* With nothing wanted there is no array, but the offset may remain. */
	struct o2ib_buf buf = { .vec = vec, .count = count, .offset = len ? offset : 0, .len = len };

	return receive(rx, msg, &buf, rlen);
}
#endif

int o2ib_shim_parse(struct o2ib_ni *ni, const u8 *wire, u64 from, void *rx, bool rdma)
{
	struct lnet_nid hop;
	struct lnet_hdr hdr;

	lnet_hdr_from_nid4(&hdr, (const struct lnet_hdr_nid4 *)wire);
	lnet_nid4_to_nid(from, &hop);
	return lnet_parse(lnet_ni_of(ni), &hdr, &hop, rx, rdma);
}

void o2ib_shim_finalize(struct o2ib_msg *msg, int status, enum o2ib_health health)
{
	lnet_msg_of(msg)->msg_health_status = (enum lnet_msg_hstatus)health;
	lnet_finalize(lnet_msg_of(msg), status);
}

struct o2ib_msg *o2ib_shim_create_reply(struct o2ib_ni *ni, struct o2ib_msg *get)
{
	struct lnet_msg *reply = lnet_create_reply_msg(lnet_ni_of(ni), lnet_msg_of(get));

	/* The reply has used up the buffer's last event, so a resend could never be answered. */
	if (reply)
		lnet_msg_of(get)->msg_no_resend = true;
	return (struct o2ib_msg *)reply;
}

void o2ib_shim_set_reply_len(struct o2ib_ni *ni, struct o2ib_msg *reply, u32 len)
{
	lnet_set_reply_msg_len(lnet_ni_of(ni), lnet_msg_of(reply), len);
}

bool o2ib_shim_inject_error(struct o2ib_msg *msg, enum o2ib_health *health)
{
	enum lnet_msg_hstatus status = LNET_MSG_STATUS_OK;

	/* LNet logs the sending NI, which only messages from lnd_send have. */
	if (!lnet_msg_of(msg)->msg_txni || !lnet_send_error_simulation(lnet_msg_of(msg), &status))
		return false;
	*health = (enum o2ib_health)status;
	return true;
}

/* A router also has NIDs on nets that this node is not on. Those are no way to reach it. */
static u32 reachable_nis(struct lnet_peer *peer)
{
	struct lnet_peer_net *theirs;
	struct lnet_net *ours;
	struct list_head *each;
	u32 count = 0;

	list_for_each_entry(theirs, &peer->lp_peer_nets, lpn_peer_nets)
		list_for_each_entry(ours, &the_lnet.ln_nets, net_list)
			if (ours->net_id == theirs->lpn_net_id)
				list_for_each(each, &theirs->lpn_peer_nis)
					count++;
	return count;
}

static bool share_a_remote_net(struct lnet_peer *one, struct lnet_peer *other)
{
	struct lnet_route *first, *second;

	list_for_each_entry(first, &one->lp_routes, lr_gwlist)
		list_for_each_entry(second, &other->lp_routes, lr_gwlist)
			if (first->lr_net == second->lr_net)
				return true;
	return false;
}

void o2ib_shim_routes(struct o2ib_msg *handle, struct o2ib_routes *routes)
{
	struct lnet_msg *msg = lnet_msg_of(handle);
	struct lnet_peer *peer = NULL, *router;
	struct list_head *each;

	*routes = (struct o2ib_routes){};
	/* LNet changes these lists only with every partition locked. */
	lnet_net_lock(msg->msg_tx_cpt);
	if (msg->msg_txni) {
		list_for_each(each, &msg->msg_txni->ni_net->net_ni_list)
			routes->local_nis++;
	}
	if (msg->msg_txpeer && msg->msg_txpeer->lpni_peer_net)
		peer = msg->msg_txpeer->lpni_peer_net->lpn_peer;
	if (peer) {
		routes->peer_nis = reachable_nis(peer);
		if (msg->msg_target_is_router) {
			list_for_each_entry(router, &the_lnet.ln_routers, lp_rtr_list)
				routes->routers += share_a_remote_net(peer, router);
		}
	}
	lnet_net_unlock(msg->msg_tx_cpt);
}

bool o2ib_shim_inject_short_map(void)
{
	return CFS_FAIL_CHECK(FAIL_LOC_SHORT_MAP);
}

/* CPU partitions */

u32 o2ib_shim_cpt_count(void)
{
	return cfs_cpt_number(lnet_cpt_table());
}

bool o2ib_shim_ni_has_cpt(struct o2ib_ni *handle, u32 cpt)
{
	struct lnet_ni *ni = lnet_ni_of(handle);

	for (int i = 0; ni->ni_cpts && i < ni->ni_ncpts; i++)
		if (ni->ni_cpts[i] == cpt)
			return true;
	return !ni->ni_cpts;
}

u32 o2ib_shim_cpt_of(struct o2ib_ni *ni, u64 nid)
{
	struct lnet_nid peer;

	lnet_nid4_to_nid(nid, &peer);
	return lnet_nid2cpt(&peer, lnet_ni_of(ni));
}

const struct cpumask *o2ib_shim_cpt_mask(u32 cpt)
{
	return *cfs_cpt_cpumask(lnet_cpt_table(), cpt);
}

int o2ib_shim_cpt_node(u32 cpt)
{
	return cfs_cpt_spread_node(lnet_cpt_table(), cpt);
}

int o2ib_shim_cpt_bind(u32 cpt)
{
	return cfs_cpt_bind(lnet_cpt_table(), cpt);
}

/* GPUDirect */

int o2ib_shim_gpu_map(struct device *dev, struct scatterlist *sg, int count,
		      enum dma_data_direction dir)
{
	return lnet_rdma_map_sg_attrs(dev, sg, count, dir);
}

void o2ib_shim_gpu_unmap(struct device *dev, struct scatterlist *sg, int count,
			 enum dma_data_direction dir)
{
	lnet_rdma_unmap_sg(dev, sg, count, dir);
}

u32 o2ib_shim_dev_prio(struct device *dev, u32 dev_idx)
{
	return lnet_get_dev_prio(dev, dev_idx);
}

static unsigned int shim_dev_prio(struct lnet_ni *ni, unsigned int dev_idx)
{
	return o2ib_drv_dev_prio(ni->ni_data, dev_idx);
}

/* Timeout and log */

int o2ib_shim_lnd_timeout(void)
{
	return lnet_get_lnd_timeout();
}

bool o2ib_shim_log_enabled(enum o2ib_log level)
{
	switch (level) {
	case O2IB_LOG_NETERROR:
		return cfs_cdebug_show(D_NETERROR, DEBUG_SUBSYSTEM);
	case O2IB_LOG_NET:
		return cfs_cdebug_show(D_NET, DEBUG_SUBSYSTEM);
	default:
		return true;
	}
}

/* Each use of these macros has one static record, so each mask needs its own. */
void o2ib_shim_log(enum o2ib_log level, const char *line)
{
	switch (level) {
	case O2IB_LOG_ERROR:
		LCONSOLE(D_ERROR, "%s\n", line);
		break;
	case O2IB_LOG_WARNING:
		LCONSOLE(D_WARNING, "%s\n", line);
		break;
	case O2IB_LOG_NETERROR:
		CNETERR("%s\n", line);
		break;
	case O2IB_LOG_NET:
		CDEBUG(D_NET, "%s\n", line);
		break;
	}
}

/* Registration */

/* No lnd_eager_recv: a router drops its locks to call that, and does not recheck what changed. */
static const struct lnet_lnd shim_lnd = {
	.lnd_type		= O2IBLND,
	.lnd_startup		= shim_startup,
	.lnd_shutdown		= shim_shutdown,
	.lnd_ctl		= shim_ctl,
	.lnd_send		= shim_send,
	.lnd_recv		= shim_recv,
	.lnd_get_dev_prio	= shim_dev_prio,
#ifdef O2IB_HAVE_GET_TIMEOUT
	.lnd_get_timeout	= o2ib_drv_timeout,
#endif
#ifdef O2IB_HAVE_TUN_DEFAULTS
	.lnd_tun_defaults	= shim_tun_defaults,
#endif
#ifdef O2IB_HAVE_NETLINK
	.lnd_nl_get		= shim_nl_get,
	.lnd_nl_set		= shim_nl_set,
	.lnd_keys		= &shim_keys,
#endif
};

int o2ib_shim_register(void)
{
#ifdef O2IB_HAVE_LIBCFS_SETUP
	int rc = libcfs_setup();

	if (rc)
		return rc;
#endif
	lnet_register_lnd(&shim_lnd);
	return 0;
}

void o2ib_shim_unregister(void)
{
	lnet_unregister_lnd(&shim_lnd);
}

#if !defined(O2IB_VENDOR_OFED)
MODULE_VERSION(LUSTRE_VERSION_STRING " (in-kernel)");
#else
MODULE_VERSION(LUSTRE_VERSION_STRING " (ext ofed: unknown)");
#endif
