# SPDX-License-Identifier: GPL-2.0
# Lustre's own LNet tests, from the tree in LUSTRE=, on each driver in turn.
# ONLY="232 310" chooses among them, and NODES=1 skips those that need a remote node.

.PHONY: sanity-lnet
sanity-lnet:
	@test -n "$(LUSTRE)" || { echo "error: give a built Lustre tree as LUSTRE=" >&2; exit 1; }
	@LUSTRE="$(LUSTRE)" ONLY="$(ONLY)" KERNEL="$(or $(KERNEL),plain)" \
		selftests/run test lustre_sanity

# Its sanity and recovery-small likewise. SUITE= names one of them; ONLY=all runs every test.
.PHONY: lustre-suites
lustre-suites:
	@test -n "$(LUSTRE)" || { echo "error: give a built Lustre tree as LUSTRE=" >&2; exit 1; }
	@LUSTRE="$(LUSTRE)" ONLY="$(ONLY)" KERNEL="$(or $(KERNEL),plain)" \
		selftests/run test 'lustre_suites.suite:$(SUITE)*'
