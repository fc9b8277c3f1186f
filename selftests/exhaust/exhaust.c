// SPDX-License-Identifier: GPL-2.0
/*
 * A node whose memory is all dirty: nothing is free above the kernel's
 * reserves, reclaim finds nothing, and no process is killed. An ordinary
 * allocation waits until that ends, and so may every process.
 *
 * Writing the parameter "seconds" begins it. An NMI ends it sooner. The log
 * tells of both.
 *
 * With "reclaimable" set, the memory is instead a full page cache while kswapd
 * is behind: direct reclaim gets it back, and kswapd does not.
 */
#include <linux/delay.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/oom.h>
#include <linux/sizes.h>
#include <linux/swap.h>
#include <linux/version.h>
#include <asm/nmi.h>

/* Taken from the reserves too, so that what traffic frees does not end it. */
#define OVERDRAFT (SZ_16M / PAGE_SIZE)

static unsigned int seconds;
static bool released;
static bool reclaimable;
module_param(reclaimable, bool, 0400);

static LIST_HEAD(pages);
static DEFINE_SPINLOCK(pages_lock);
static struct task_struct *taker;

static unsigned long give_back(unsigned long most)
{
	unsigned long count;

	for (count = 0; count < most; count++) {
		struct page *page;

		spin_lock(&pages_lock);
		page = list_first_entry_or_null(&pages, struct page, lru);
		if (page)
			list_del(&page->lru);
		spin_unlock(&pages_lock);
		if (!page)
			break;
		__free_page(page);
		cond_resched();
	}
	return count;
}

#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 7, 0)
static struct shrinker *shrinker;

static unsigned long count_pages(struct shrinker *unused, struct shrink_control *control)
{
	return current_is_kswapd() || current == READ_ONCE(taker) ? 0 : totalram_pages();
}

static unsigned long scan_pages(struct shrinker *unused, struct shrink_control *control)
{
	unsigned long count = give_back(control->nr_to_scan);

	mm_account_reclaimed_pages(count);
	return count ?: SHRINK_STOP;
}

static int shrinker_start(void)
{
	shrinker = shrinker_alloc(0, KBUILD_MODNAME);
	if (!shrinker)
		return -ENOMEM;
	shrinker->count_objects = count_pages;
	shrinker->scan_objects = scan_pages;
	shrinker_register(shrinker);
	return 0;
}

#define shrinker_stop() shrinker_free(shrinker)
#else
#define shrinker_start() (-EOPNOTSUPP)
#define shrinker_stop() ((void)0)
#endif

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

static void take(gfp_t gfp, unsigned long most)
{
	struct page *page;

	while (most-- && (page = alloc_page(gfp | __GFP_NOWARN))) {
		spin_lock(&pages_lock);
		list_add(&page->lru, &pages);
		spin_unlock(&pages_lock);
		cond_resched();
	}
}

static void exhaust(struct work_struct *work)
{
	unsigned long deadline;

	WRITE_ONCE(taker, current);
	register_oom_notifier(&oom_notifier);
	take(GFP_KERNEL | __GFP_RETRY_MAYFAIL, ULONG_MAX);
	take(GFP_NOWAIT | __GFP_MEMALLOC, reclaimable ? 0 : OVERDRAFT);
	pr_info("exhaust: memory has run out\n");

	deadline = jiffies + seconds * HZ;
	while (!READ_ONCE(released) && time_before(jiffies, deadline)) {
		take(GFP_NOWAIT, ULONG_MAX);
		msleep(20);
	}

	pr_info("exhaust: memory is back\n");
	give_back(ULONG_MAX);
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
	int err = reclaimable ? shrinker_start() : 0;

	err = err ?: register_nmi_handler(NMI_LOCAL, release, 0, KBUILD_MODNAME);
	if (err)
		shrinker_stop();
	return err;
}

static void __exit exhaust_exit(void)
{
	cancel_delayed_work_sync(&exhaust_work);
	unregister_nmi_handler(NMI_LOCAL, KBUILD_MODNAME);
	shrinker_stop();
}

module_init(exhaust_init);
module_exit(exhaust_exit);
MODULE_DESCRIPTION("Takes all free memory, for tests");
MODULE_LICENSE("GPL");
