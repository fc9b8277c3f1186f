// SPDX-License-Identifier: GPL-2.0
/* The adapters that can be imitated. Limits that firmware sets have typical values. */
#include "strict.h"

/* An mlx5 send-queue slot has this much beside its gather list, and is a multiple of a block. */
#define SLOT_OVERHEAD	132
#define SLOT_BLOCK	64

#define MLX5				\
	.driver_id = RDMA_DRIVER_MLX5,	\
	.max_sge = 30,			\
	.max_qp_wr = 8192,		\
	.max_cqe = 4194303,		\
	.max_srq_wr = 32767,		\
	.dma = true,			\
	.gaps = true,			\
	.regions_hold_pd = true,	\
	.send_queue_bytes = SZ_2M

static const struct strict_profile profiles[] = {
	{
		.name = "mlx5",
		MLX5,
	}, {
		.name = "mlx5_ib",
		MLX5,
		.infiniband_timers = true,
	}, {
		.name = "hfi1",
		.driver_id = RDMA_DRIVER_HFI1,
		.max_sge = RXE_MAX_SGE,
		.max_qp_wr = 16383,
		.max_cqe = 3145727,
		.max_srq_wr = 131071,
		.keys_change_at_post = true,
		.no_last_wqe = true,
	}, {
		.name = "irdma",
		.driver_id = RDMA_DRIVER_IRDMA,
		.max_sge = 13,
		.max_qp_wr = 4063,
		.max_cqe = 1048574,
		.retry_event = IB_EVENT_QP_FATAL,
		.stale_completions = true,
		.dma = true,
	}, {
		.name = "bnxt_re",
		.driver_id = RDMA_DRIVER_BNXT_RE,
		.max_sge = 6,
		.max_qp_wr = 65407,
		.max_cqe = 1048575,
		.max_srq_wr = 65534,
		.dma = true,
		.lost_id = 0x46454e43,
		.no_last_wqe = true,
		.stop_drops_successes = true,
		.retry_event = IB_EVENT_QP_ACCESS_ERR,
	}, {
		.name = "qedr",
		.driver_id = RDMA_DRIVER_QEDR,
		.max_sge = 4,
		.max_qp_wr = 32767,
		.max_cqe = 8388480,
		.broken_srq = true,
		.stale_completions = true,
		.max_srq_wr = 32767,
		.dma = true,
	},
};

const struct strict_profile *strict_profile;

static char *profile = "mlx5";
module_param(profile, charp, 0444);
MODULE_PARM_DESC(profile, "The adapter to imitate");

int strict_profile_choose(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(profiles); i++) {
		if (!strcmp(profiles[i].name, profile)) {
			strict_profile = &profiles[i];
			return 0;
		}
	}
	pr_err("no profile is called %s\n", profile);
	return -EINVAL;
}

/* Soft-RoCE enforces whatever its attributes say. */
void strict_profile_limit(struct ib_device_attr *attr)
{
	attr->max_send_sge = strict_profile->max_sge;
	attr->max_recv_sge = strict_profile->max_sge;
	attr->max_sge_rd = strict_profile->max_sge;
	attr->max_srq_sge = min(attr->max_srq_sge, strict_profile->max_sge);
	if (strict_profile->broken_srq)
		attr->max_srq_sge = 0;
	attr->max_qp_wr = strict_profile->max_qp_wr;
	attr->max_cqe = strict_profile->max_cqe;
	attr->max_srq_wr = strict_profile->max_srq_wr;
	if (!attr->max_srq_wr)
		attr->max_srq = 0;
	if (strict_profile->gaps)
		attr->kernel_cap_flags |= IBK_SG_GAPS_REG;
}

/* Applies the limit that no attribute tells of. */
bool strict_profile_fits(const struct ib_qp_cap *cap)
{
	u64 slot = ALIGN(SLOT_OVERHEAD + (u64)cap->max_send_sge * sizeof(struct ib_sge),
			 SLOT_BLOCK);

	return !strict_profile->send_queue_bytes ||
	       cap->max_send_wr * slot <= strict_profile->send_queue_bytes;
}
