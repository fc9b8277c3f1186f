# SPDX-License-Identifier: GPL-2.0
# Targets that use the test bed. Their variables reach it through the
# environment; Documentation/developer/testing.md lists them.

.PHONY: test lint demo shell soak bench

test:
	@set -f; selftests/run test $(T)

lint:
	@scripts/lint

demo shell soak bench:
	@selftests/run $@

-include selftests/lustre/lustre.mk
