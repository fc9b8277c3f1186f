/* SPDX-License-Identifier: GPL-2.0 */
/* What older kernels lack. kernel.mk searches their headers for each word. */
#ifndef O2IB_COMPAT_H
#define O2IB_COMPAT_H

#include <linux/cpumask.h>
#include <rdma/rdma_cm.h>

#ifdef O2IB_LACKS_cpumask_nth_and
static inline unsigned int cpumask_nth_and(unsigned int n, const struct cpumask *a,
					   const struct cpumask *b)
{
	unsigned int cpu;

	for_each_cpu_and(cpu, a, b)
		if (!n--)
			return cpu;
	return nr_cpu_ids;
}
#endif

#ifdef O2IB_LACKS_cpumask_weight_and
static inline unsigned int cpumask_weight_and(const struct cpumask *a, const struct cpumask *b)
{
	unsigned int cpu, n = 0;

	for_each_cpu_and(cpu, a, b)
		n++;
	return n;
}
#endif

#ifdef O2IB_LACKS_kernel_cap_flags
#define kernel_cap_flags device_cap_flags
#define IBK_SG_GAPS_REG IB_DEVICE_SG_GAPS_REG
#endif

#ifdef O2IB_LACKS_ibdev_to_node
#define ibdev_to_node(d) ((d)->dev.parent ? dev_to_node((d)->dev.parent) : NUMA_NO_NODE)
#endif

/* The timer is then set only once the connection is established. */
#ifdef O2IB_LACKS_rdma_set_min_rnr_timer
#define rdma_set_min_rnr_timer(id, timer) (-EOPNOTSUPP)
#endif

/* Only NVIDIA's stack has this field. On accepting, it overrides rdma_set_min_rnr_timer(). */
#ifdef O2IB_LACKS_ib_rnr_timeout
#define conn_param_set_rnr_timer(param, timer) ((void)0)
#else
#define conn_param_set_rnr_timer(param, timer) ((param)->min_rnr_timer = (timer))
#endif

#endif /* O2IB_COMPAT_H */
