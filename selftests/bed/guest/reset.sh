# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Functions that bring a guest back to a known state between tests.

# Unload the driver and whatever of Lustre is loaded.
unload_modules() {
	local name users state progress=1 left
	if [ -d /sys/module/obdclass ]; then
		umount -a -f -t lustre,lustre_tgt
	fi
	[ ! -d /sys/module/lnet_selftest ] || rmmod lnet_selftest
	while ((progress)); do
		progress=0 left=()
		while read -r name _ users _ _ _ state; do
			# The strict adapter and a vendor's RDMA stack are out of tree too.
			[[ $state == *O* && $name != @(rdma_*|ib_*|iw_cm|mlx_compat) ]] || continue
			if ((users == 0)) && rmmod "$name"; then
				progress=1
			else
				left+=("$name")
			fi
		done <<<"$(</proc/modules)"
		if ((!progress)) && [ -d /sys/module/lnet ] && [ -z "${unconfigured:-}" ]; then
			local unconfigured=1
			lnetctl lnet unconfigure
			progress=1
		fi
	done
	((${#left[@]} == 0)) || { echo "still loaded: ${left[*]}" >&2; return 1; }
}

unload_soft_roce() {
	[ ! -d /sys/module/rdma_rxe ] || rmmod rdma_rxe
}

# load_strict MODULE PROFILE: put the strict adapter in soft-RoCE's place.
load_strict() {
	local needed
	IFS=, read -ra needed <<<"$(modinfo -F depends "$1")"
	unload_soft_roce &&
		{ ((${#needed[@]} == 0)) || modprobe -a "${needed[@]}"; } &&
		insmod "$1" profile="$2" &&
		echo 1 >/sys/kernel/debug/dma-api/all_errors
}

# Give commands to all strict adapters, if there are any.
tell_strict() {
	local command control=/sys/kernel/debug/strict/control
	for command; do
		[ ! -e $control ] || echo "all $command" >$control
	done
}

# With the driver gone, warn of what it left on a strict adapter, and start afresh.
reset_strict() {
	local lenient=/sys/module/rdma_rxe/parameters/lenient
	tell_strict audit zero
	[ ! -e $lenient ] || echo 0 >$lenient
}

# Print what a test may have changed about the network.
network_state() {
	ip -4 -oneline -batch - <<<$'link\naddress\nroute show table all\nrule'
	tc qdisc
	echo /sys/class/infiniband/* /run/netns/*
}

clear_network() {
	local path
	for path in /sys/class/infiniband/*; do
		[ ! -e "$path" ] || rdma link delete "${path##*/}"
	done
	[ ! -d /run/netns ] || ip -all netns delete
	for path in /sys/class/net/*; do
		if [ -e "$path/device" ]; then
			tc qdisc del dev "${path##*/}" root 2>/dev/null
			ip -batch - <<<"link set ${path##*/} down nomaster
				address flush dev ${path##*/}"
		elif [ -d "$path" ] && [ "${path##*/}" != lo ]; then
			ip link delete "${path##*/}"
		fi
	done
	return 0
}
