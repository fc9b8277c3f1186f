/* SPDX-License-Identifier: GPL-2.0 */
/* The module's parameters, exactly as typed. Rust interprets them. */
#ifndef O2IB_PARAMS_H
#define O2IB_PARAMS_H

struct o2ib_param_values {
	int service;
	int cksum;
	int timeout;
	int nscheds;
	unsigned int conns_per_peer;
	int ntx;
	int credits;
	int peer_credits;
	int peer_credits_hiw;
	int peer_buffer_credits;
	int peer_timeout;
	char *ipif_name;
	int retry_count;
	int rnr_retry_count;
	int keepalive;
	int ib_mtu;
	int concurrent_sends;
	int use_fastreg_gaps;
	int map_on_demand;
	int fmr_pool_size;
	int fmr_flush_trigger;
	int fmr_cache;
	int dev_failover;
	int require_privileged_port;
	int use_privileged_port;
	unsigned int wrq_sge;
	int tos;
	char *persistent_peers;
	int use_srq;
	unsigned int busy_poll;
	int direct_get;
	unsigned int max_connections;
	unsigned int max_handshakes;
	unsigned int max_peer_connections;
	unsigned int max_peer_handshakes;
	unsigned int features;
	unsigned int max_eager;
	unsigned int echo_timeout;
	int resume_timeout;
	/* These two are set by the build. */
	const char *version;
	const char *commit;
#ifdef O2IB_FAULTS
	unsigned int fail_nth;
#endif
};

extern struct o2ib_param_values o2ib_params;

#endif /* O2IB_PARAMS_H */
