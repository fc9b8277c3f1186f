# SPDX-License-Identifier: GPL-2.0
# How to compile lnet_shim.c against the built Lustre tree in $(LUSTRE).
# Defines LUSTRE_CFLAGS (for that file alone), LUSTRE_SYMVERS and LUSTRE_VERSION.

LUSTRE_SYMVERS := $(LUSTRE)/Module.symvers
LUSTRE_VERSION := $(shell sed -n 's/^.define LUSTRE_VERSION_STRING "\(.*\)"/\1/p' \
			  $(LUSTRE)/config.h)

lustre-dirs := include include/uapi libcfs/include libcfs/include/libcfs \
	       lnet/include lnet/include/uapi lustre/include lustre/include/uapi
lustre-lnet := $(dir $(firstword $(wildcard $(LUSTRE)/include/linux/lnet/lib-lnet.h \
					    $(LUSTRE)/lnet/include/lnet/lib-lnet.h)))

# $(call lustre-probe,MACRO,HEADER,PATTERN) defines MACRO if PATTERN occurs in
# LNet's HEADER, which is searched as one line.
lustre-probe = $(shell grep -qszE '$(3)' $(lustre-lnet)$(2) && echo -D$(1))

LUSTRE_CFLAGS := \
	$(addprefix -include ,$(wildcard $(LUSTRE)/undef.h) $(LUSTRE)/config.h) \
	$(addprefix -I,$(wildcard $(addprefix $(LUSTRE)/,$(lustre-dirs)))) \
	$(call lustre-probe,O2IB_HAVE_RECV_ITER,lib-types.h,\*lnd_recv[^;]*iov_iter) \
	$(call lustre-probe,O2IB_HAVE_GET_TIMEOUT,lib-types.h,\*lnd_get_timeout) \
	$(call lustre-probe,O2IB_HAVE_TUN_DEFAULTS,lib-types.h,\*lnd_tun_defaults) \
	$(call lustre-probe,O2IB_HAVE_EXPORT_BACKUP,lib-types.h,\*lnd_nl_get[^;]*export_backup) \
	$(call lustre-probe,O2IB_HAVE_DEFAULT_CPTS,lib-lnet.h,lnet_ni_set_default_cpts) \
	$(if $(OFED),-DO2IB_VENDOR_OFED)
