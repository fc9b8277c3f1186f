# SPDX-License-Identifier: GPL-2.0
"""Made-up metrics of a whole site, and what Prometheus's engine makes of them."""
