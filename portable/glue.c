// SPDX-License-Identifier: GPL-2.0
/* Defines the functions that glue.h lists, and the module's entry points. */

#include <linux/module.h>

#define O2IB_DEFINE_HELPERS
#include "glue.h"

static int __init glue_init(void)
{
	return o2ib_os_init();
}

static void __exit glue_exit(void)
{
	o2ib_os_exit();
}

module_init(glue_init);
module_exit(glue_exit);
MODULE_LICENSE("GPL");

#ifdef O2IB_VENDOR_OFED
/* The module_init() of NVIDIA's 24.10 takes no address, so objtool would seal its IBT landing pad. */
static int (*init_address)(void) __used __initdata = init_module;
#endif
