// SPDX-License-Identifier: GPL-2.0
/* LNet's lesser services: CPU partitions, GPU mapping, fault injection and the log. */
#include <linux/dma-mapping.h>
#include <linux/moduleparam.h>
#include <linux/sched.h>
#include <linux/slab.h>

#include "standin.h"

#define MAX_CPTS 8

static char *standin_cpts;
module_param(standin_cpts, charp, 0444);
MODULE_PARM_DESC(standin_cpts, "Test fixture: each partition's CPUs, as in 0-1:2:none");

static struct cpumask cpt_masks[MAX_CPTS];
static u32 cpt_count;

static atomic_t fail_sends, short_maps, no_replies;
static enum o2ib_health fail_health = O2IB_HEALTH_LOCAL_DROPPED;
static int gpu = 1;	/* 1: map; 0: call it ordinary memory; negative: fail so */
static int lnd_timeout = 49;
static bool verbose;

int standin_cpts_init(void)
{
	char *copy __free(kfree) = kstrdup(standin_cpts ?: "all", GFP_KERNEL);
	char *rest = copy, *list;

	if (!copy)
		return -ENOMEM;
	for (; (list = strsep(&rest, ":")); cpt_count++) {
		struct cpumask *mask = &cpt_masks[cpt_count];

		if (cpt_count == MAX_CPTS)
			return -EINVAL;
		/* Older kernels do not parse this word. */
		if (!strcmp(list, "all"))
			cpumask_setall(mask);
		else if (strcmp(list, "none") && cpulist_parse(list, mask))
			return -EINVAL;
		cpumask_and(mask, mask, cpu_online_mask);
	}
	return 0;
}

u32 o2ib_shim_cpt_count(void)
{
	return cpt_count;
}

bool o2ib_shim_ni_has_cpt(struct o2ib_ni *ni, u32 cpt)
{
	return cpt < cpt_count && test_bit(cpt, &ni->cpts);
}

/* The address modulo the NI's partitions, so that a test can aim at one. */
u32 o2ib_shim_cpt_of(struct o2ib_ni *ni, u64 nid)
{
	return find_nth_bit(&ni->cpts, MAX_CPTS, (u8)nid % hweight_long(ni->cpts));
}

const struct cpumask *o2ib_shim_cpt_mask(u32 cpt)
{
	return WARN_ON(cpt >= cpt_count) ? cpu_none_mask : &cpt_masks[cpt];
}

int o2ib_shim_cpt_node(u32 cpt)
{
	unsigned int cpu = cpumask_first(o2ib_shim_cpt_mask(cpt));

	return cpu < nr_cpu_ids ? cpu_to_node(cpu) : NUMA_NO_NODE;
}

int o2ib_shim_cpt_bind(u32 cpt)
{
	standin_needs_thread();
	return set_cpus_allowed_ptr(current, o2ib_shim_cpt_mask(cpt));
}

bool standin_gpu_present(void)
{
	return READ_ONCE(gpu) != 0;
}

/* Software devices have no @dev, and take kernel addresses. */
int o2ib_shim_gpu_map(struct device *dev, struct scatterlist *sg, int count,
		      enum dma_data_direction dir)
{
	int mode = READ_ONCE(gpu), i;
	struct scatterlist *s;

	standin_needs_thread();
	if (mode <= 0)
		return mode;
	for_each_sg(sg, s, count, i)
		sg_assign_page(s, standin_gpu_page(sg_page(s)));
	if (dev) {
		count = dma_map_sg(dev, sg, count, dir);
		if (!count)
			return -EIO;
	} else {
		for_each_sg(sg, s, count, i) {
			sg_dma_address(s) = (uintptr_t)sg_virt(s);
			sg_dma_len(s) = s->length;
		}
	}
	standin_count(COUNT_GPU_MAPS, 1);
	return count;
}

void o2ib_shim_gpu_unmap(struct device *dev, struct scatterlist *sg, int count,
			 enum dma_data_direction dir)
{
	standin_needs_thread();
	if (dev)
		dma_unmap_sg(dev, sg, count, dir);
	standin_count(COUNT_GPU_UNMAPS, 1);
}

u32 o2ib_shim_dev_prio(struct device *dev, u32 dev_idx)
{
	return 100 + dev_idx;
}

static unsigned int standin_peer_nis = 1;
module_param(standin_peer_nis, uint, 0644);
MODULE_PARM_DESC(standin_peer_nis, "how many interfaces every peer is said to have");

void o2ib_shim_routes(struct o2ib_msg *msg, struct o2ib_routes *routes)
{
	standin_needs_thread();
	*routes = (struct o2ib_routes){ .local_nis = 1, .peer_nis = READ_ONCE(standin_peer_nis) };
}

bool o2ib_shim_inject_error(struct o2ib_msg *msg, enum o2ib_health *health)
{
	standin_needs_thread();
	if (atomic_dec_if_positive(&fail_sends) < 0)
		return false;
	*health = READ_ONCE(fail_health);
	return true;
}

bool o2ib_shim_inject_short_map(void)
{
	return atomic_dec_if_positive(&short_maps) >= 0;
}

bool standin_inject_no_reply(void)
{
	return atomic_dec_if_positive(&no_replies) >= 0;
}

int o2ib_shim_lnd_timeout(void)
{
	return READ_ONCE(lnd_timeout);
}

bool o2ib_shim_log_enabled(enum o2ib_log level)
{
	return level != O2IB_LOG_NET || READ_ONCE(verbose);
}

void o2ib_shim_log(enum o2ib_log level, const char *line)
{
	if (level == O2IB_LOG_ERROR)
		pr_err("ko2iblnd: %s\n", line);
	else if (level == O2IB_LOG_WARNING)
		pr_warn("ko2iblnd: %s\n", line);
	else if (o2ib_shim_log_enabled(level))
		pr_info("ko2iblnd: %s\n", line);
}

static void set_counter(struct standin_cmd *cmd, const char *key, atomic_t *counter)
{
	if (standin_arg(cmd, key))
		atomic_set(counter, standin_arg_int(cmd, key, 0));
}

int standin_cmd_set(struct standin_cmd *cmd)
{
	WRITE_ONCE(fail_health, standin_arg_int(cmd, "health", fail_health));
	WRITE_ONCE(gpu, standin_arg_int(cmd, "gpu", gpu));
	WRITE_ONCE(lnd_timeout, standin_arg_int(cmd, "lnd_timeout", lnd_timeout));
	WRITE_ONCE(verbose, standin_arg_int(cmd, "verbose", verbose));
	set_counter(cmd, "fail_sends", &fail_sends);
	set_counter(cmd, "short_maps", &short_maps);
	set_counter(cmd, "no_replies", &no_replies);
	return standin_args_bad(cmd) ? -EINVAL : 0;
}
