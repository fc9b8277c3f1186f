# SPDX-License-Identifier: GPL-2.0
# What this kernel and its RDMA stack lack. Version numbers say nothing, because distributions
# backport.

# A vendor's RDMA headers replace the kernel's; its other headers only add to them.
header-trees = $(or $(if $(filter rdma/%,$(1)),$(OFED)),$(OFED) $(srctree))

# $(call lacks,WORD,HEADER) defines O2IB_LACKS_WORD unless the header has that word.
lacks = $(shell grep -qsw $(1) $(addsuffix /include/$(2),$(call header-trees,$(2))) || \
		echo -DO2IB_LACKS_$(1))

# For compat.h, here and in the stand-in core.
KERNEL_LACKS := \
	$(call lacks,cpumask_nth_and,linux/cpumask.h) \
	$(call lacks,cpumask_weight_and,linux/cpumask.h) \
	$(call lacks,kernel_cap_flags,rdma/ib_verbs.h) \
	$(call lacks,ibdev_to_node,rdma/ib_verbs.h) \
	$(call lacks,rdma_set_min_rnr_timer,rdma/rdma_cm.h) \
	$(call lacks,ib_rnr_timeout,rdma/rdma_cm.h) \
	$(call lacks,bvec_set_page,linux/bvec.h) \
	$(call lacks,find_nth_bit,linux/find.h) \
	$(call lacks,scoped_guard,linux/cleanup.h)
