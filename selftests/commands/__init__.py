# SPDX-License-Identifier: GPL-2.0
"""What make demo, shell, soak and bench run. Each module has a main()."""
