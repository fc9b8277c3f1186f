// SPDX-License-Identifier: GPL-2.0
/*
 * Declared in C because Rust's module! macro cannot put a parameter in sysfs,
 * where lnetctl reads "service" and writes "timeout".
 */

#include <linux/module.h>

#include "params.h"

/*
 * An LNet that cannot ask for the timeout ends messages by its own, and a failure reported later
 * is neither resent nor counted. There the default is LNet's figure, as in its C driver.
 */
#if defined(O2IB_STANDIN) || defined(O2IB_HAVE_GET_TIMEOUT)
#define DEFAULT_TIMEOUT 50
#else
#define DEFAULT_TIMEOUT 0
#endif

struct o2ib_param_values o2ib_params = {
	.service = 987,
	.timeout = DEFAULT_TIMEOUT,
	.conns_per_peer = 1,
	.ntx = 512,
	.credits = 256,
	.peer_credits = 8,
	.peer_timeout = 180,
	.ipif_name = "ib0",
	.retry_count = 5,
	.rnr_retry_count = 6,
	.keepalive = 100,
	.map_on_demand = 1,
	.fmr_pool_size = 512,
	.fmr_flush_trigger = 384,
	.fmr_cache = 1,
	.use_privileged_port = 1,
	.wrq_sge = 2,
	.tos = -1,
	.persistent_peers = "",
	.use_srq = -1,
	.direct_get = -1,
	.max_connections = 1048576,
	.max_handshakes = 131072,
	.max_peer_connections = 1024,
	.max_peer_handshakes = 512,
	.features = 0x1ef,
	.max_eager = 36864,
	.resume_timeout = -1,
	.version = O2IB_VERSION,
	.commit = O2IB_COMMIT,
};

#define PARAM(name, type, mode, text)					\
	module_param_named(name, o2ib_params.name, type, mode);	\
	MODULE_PARM_DESC(name, text)

PARAM(service, int, 0444, "port to listen on and to dial");
PARAM(cksum, int, 0644, "checksum messages, but not bulk data (0 or 1)");
PARAM(timeout, int, 0644, "seconds a message may wait or go unanswered (0: LNet's figure)");
PARAM(nscheds, int, 0444, "scheduler threads per CPU partition (0: automatic)");
PARAM(conns_per_peer, uint, 0444, "connections to open to each peer");
PARAM(ntx, int, 0444, "most idle send buffers to keep");
PARAM(credits, int, 0444, "most sends in progress on an interface");
PARAM(peer_credits, int, 0444, "most sends in progress to one peer (8 to 255)");
PARAM(peer_credits_hiw, int, 0444, "owed credits that are returned without waiting for traffic");
PARAM(peer_buffer_credits, int, 0444, "router buffers that one peer may hold");
PARAM(peer_timeout, int, 0444, "seconds of silence after which LNet doubts a peer");
PARAM(ipif_name, charp, 0444, "interface for a net that names none");
PARAM(retry_count, int, 0644, "transport retries on new connections (0 to 7)");
PARAM(rnr_retry_count, int, 0644, "receiver-not-ready retries on new connections (7: endless)");
PARAM(keepalive, int, 0644, "idle seconds before a NOOP is sent (0: never)");
PARAM(ib_mtu, int, 0444, "path MTU: 256, 512, 1024, 2048 or 4096 (0: the path's own)");
PARAM(concurrent_sends, int, 0444, "most uncompleted sends on a connection (0: peer_credits)");
PARAM(use_fastreg_gaps, int, 0444, "1: register sinks with holes directly where the adapter can");
PARAM(map_on_demand, int, 0444, "obsolete");
PARAM(fmr_pool_size, int, 0444, "most idle memory regions to keep (at least ntx / 4)");
PARAM(fmr_flush_trigger, int, 0444, "obsolete");
PARAM(fmr_cache, int, 0444, "obsolete");
PARAM(dev_failover, int, 0444, "follow an address to another adapter (1: on bonds, 2: always)");
PARAM(require_privileged_port, int, 0644, "refuse callers whose source port is 1024 or higher");
PARAM(use_privileged_port, int, 0644, "dial from a port below 1024");
PARAM(wrq_sge, uint, 0444, "least number of gather entries per write");
PARAM(tos, int, 0444, "type of service of outgoing connections (-1: none, or 0 to 255)");
PARAM(persistent_peers, charp, 0444, "NIDs to stay connected to, separated by commas");
PARAM(use_srq, int, 0444, "share receive queues (-1: on adapters known to work, 0 or 1)");
PARAM(busy_poll, uint, 0644, "microseconds a scheduler polls before it sleeps (0 to 1000)");
PARAM(direct_get, int, 0644, "GET_REQ to C peers (-1: bulk data, 0: never, 1: all but pings)");
PARAM(max_connections, uint, 0644, "connections per interface past which requests are rejected");
PARAM(max_handshakes, uint, 0644,
      "incoming handshakes per interface past which requests are rejected");
PARAM(max_peer_connections, uint, 0644,
      "connections with one peer past which its requests are rejected");
PARAM(max_peer_handshakes, uint, 0644,
      "handshakes with one peer past which its requests are rejected");
PARAM(features, uint, 0644, "mask of the extensions to offer on new connections (0: none)");
PARAM(max_eager, uint, 0644, "largest message on new connections, in bytes (4096 to 36864)");
PARAM(echo_timeout, uint, 0644, "seconds of silence that close a connection (0: none do)");
PARAM(resume_timeout, int, 0644,
      "seconds to hold a broken connection's messages (0: never, -1: a quarter of timeout)");

#ifdef O2IB_FAULTS
PARAM(fail_nth, uint, 0644, "fail the Nth next allocation or verb");
MODULE_INFO(fault_hooks, "yes");
#endif

MODULE_DESCRIPTION("LNet driver for InfiniBand, RoCE and iWARP");
MODULE_INFO(implementation, "rust");
MODULE_INFO(driver_version, O2IB_VERSION);
MODULE_INFO(driver_commit, O2IB_COMMIT);
#ifdef O2IB_PORTABLE
MODULE_INFO(rust_build, "portable");
#else
MODULE_INFO(rust_build, "native");
#endif
#ifdef O2IB_STANDIN
MODULE_INFO(lnet_core, "standin");
#else
MODULE_INFO(lnet_core, "lustre");
#endif
