// SPDX-License-Identifier: GPL-2.0
/*
 * A node whose memory is all dirty: nothing is free above the kernel's
 * reserves, reclaim finds nothing, and no process is killed. An ordinary
 * allocation waits until that ends, and so may every process.
 *
 * Writing the parameter "seconds" begins it. An NMI ends it sooner. The log
 * tells of both.
 */
#include <linux/delay.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/oom.h>
#include <linux/sizes.h>
#include <asm/nmi.h>

/* Taken from the reserves too, so that what traffic frees does not end it. */
#define OVERDRAFT (SZ_16M / PAGE_SIZE)

static unsigned int seconds;
static bool released;

static int release(unsigned int type, struct pt_regs *regs)
{
	WRITE_ONCE(released, true);
	return NMI_HANDLED;
}

static int spare_processes(struct notifier_block *block, unsigned long unused, void *freed)
{
	*(unsigned long *)freed += 1;
	msleep(100);
	return NOTIFY_OK;
}

static struct notifier_block oom_notifier = { .notifier_call = spare_processes };

static void take(struct list_head *pages, gfp_t gfp, unsigned long most)
{
	struct page *page;

	while (most-- && (page = alloc_page(gfp | __GFP_NOWARN))) {
		list_add(&page->lru, pages);
		cond_resched();
	}
}

static void exhaust(struct work_struct *work)
{
	struct page *page, *next;
	unsigned long deadline;
	LIST_HEAD(pages);

	register_oom_notifier(&oom_notifier);
	take(&pages, GFP_KERNEL | __GFP_RETRY_MAYFAIL, ULONG_MAX);
	take(&pages, GFP_NOWAIT | __GFP_MEMALLOC, OVERDRAFT);
	pr_info("exhaust: memory has run out\n");

	deadline = jiffies + seconds * HZ;
	while (!READ_ONCE(released) && time_before(jiffies, deadline)) {
		take(&pages, GFP_NOWAIT, ULONG_MAX);
		msleep(20);
	}

	pr_info("exhaust: memory is back\n");
	list_for_each_entry_safe(page, next, &pages, lru) {
		__free_page(page);
		cond_resched();
	}
	unregister_oom_notifier(&oom_notifier);
}

static DECLARE_DELAYED_WORK(exhaust_work, exhaust);

static int begin(const char *text, const struct kernel_param *param)
{
	int err = param_set_uint(text, param);

	/* The writer needs memory to say that it has written. */
	if (!err)
		queue_delayed_work(system_unbound_wq, &exhaust_work, HZ / 2);
	return err;
}

module_param_call(seconds, begin, NULL, &seconds, 0200);

static int __init exhaust_init(void)
{
	return register_nmi_handler(NMI_LOCAL, release, 0, KBUILD_MODNAME);
}

static void __exit exhaust_exit(void)
{
	cancel_delayed_work_sync(&exhaust_work);
	unregister_nmi_handler(NMI_LOCAL, KBUILD_MODNAME);
}

module_init(exhaust_init);
module_exit(exhaust_exit);
MODULE_DESCRIPTION("Takes all free memory, for tests");
MODULE_LICENSE("GPL");
